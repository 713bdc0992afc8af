"""The deep survival paper's claims, on simulated data with known truth."""

import numpy as np
from sklearn.impute import IterativeImputer, SimpleImputer

import outlast as ol
from outlast.simulate import TwoPeakedStudy, cox_study, informative_gaps

from .reporting import print_header, print_row


def run(options, checker):
    train, test = TwoPeakedStudy.draw(20_000, 10), TwoPeakedStudy.draw(20_000, 11)
    print_header("two peaks, 20,000 rows", "nats per row below the truth")
    for head in ("categorical", "flow", "weibull"):
        model = ol.DeepSurvival(head).fit(train.X, train.y)
        deficit = np.mean(test.log_likelihood() - model.log_likelihood(test.X, test.y))
        print_row(head, checker.check(f"{deficit:.3f}", (deficit < 0.02) == (head != "weibull")))

    X, y = informative_gaps(5000, 10)
    new_X, new_y = informative_gaps(20_000, 11)
    scores = []
    print()
    print_header("informative missingness, 5,000 rows", "concordance", "log-likelihood")
    imputers = {"masks": None, "mean imputation": SimpleImputer(), "iterative imputation": IterativeImputer()}
    for name, imputer in imputers.items():
        train_X, imputed_X = (X, new_X) if imputer is None else (imputer.fit_transform(X), imputer.transform(new_X))
        model = ol.DeepSurvival().fit(train_X, y)
        scores.append(model.log_likelihood(imputed_X, new_y, 0.1).mean())
        log_likelihood = checker.check(f"{scores[-1]:.3f}", scores[-1] <= scores[0])
        print_row(name, f"{model.score(imputed_X, new_y):.3f}", log_likelihood)

    study_count = options.study_count or 8
    print()
    print_header(f"linear truth, mean of {study_count} studies", "DeepSurvival", "Cox")
    for rows, columns in ((50, 5), (200, 10), (400, 50), (2000, 20)):
        studies = [cox_study(rows + 3000, columns, random_state=10 + index) for index in range(study_count)]
        results = [[_fit_and_score(model(), study, rows) for study in studies] for model in (ol.DeepSurvival, ol.Cox)]
        cells = (f"{concordance:.4f} / {brier:.4f}" for concordance, brier in np.mean(results, axis=1))
        print_row(f"{rows:,} x {columns}", *cells)


def _fit_and_score(model, study, rows):
    X, y = study.X[rows:], study.y[rows:]
    times = np.quantile(study.y.time[study.y.event], np.arange(1, 10) / 10)
    model.fit(study.X[:rows], study.y[:rows])
    return model.score(X, y), ol.metrics.brier(y, model.predict_survival_function(X, times), times).mean()
