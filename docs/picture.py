"""Draws the README's picture from the demo's study: python docs/picture.py"""

from pathlib import Path

from matplotlib.figure import Figure

import outlast as ol

study = ol.simulate.cox_study(5400, 100)
model = ol.Cox().fit(study.X[:400], study.y[:400])
table = model.summary()
figure = Figure(figsize=(9, 3.1), layout="constrained")
left, right = figure.subplots(1, 2)
left.axline((0, 0), slope=1, color="black", linewidth=0.8)
left.plot(study.coef, table["coef_uncorrected"], "o", color="#8a8a8a", fillstyle="none", markersize=4, label="ML")
left.plot(study.coef, table["coef"], "o", color="#0072B2", markersize=3, label="Corrected")
left.set(xlabel="True coefficient", ylabel="Estimate")
left.legend(frameon=False)
left.spines[["top", "right"]].set_visible(False)
ol.plots.overfitting(model, ax=right)
figure.savefig(Path(__file__).with_name("overfitting.png"), dpi=100, metadata={"Software": None})
