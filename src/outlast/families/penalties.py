"""A family's loss with quadratic penalties, as a function of the coefficients."""

from dataclasses import dataclass

from outlast.families.base import Family, Point
from outlast.numerics import linalg
from outlast.numerics.arrays import Matrix, Vector


@dataclass(slots=True)
class PenalisedLoss:
    """The objective loss(eta) + sum(predictor_penalty * eta^2) / 2 + sum(ridge * coef^2) / 2, with eta = X @ coef.

    `predictor_penalty` has one value per row, and `ridge` one per column, which it shrinks towards `ridge_centre`. The
    predictor penalty is invariant to
    linear transformations of the covariates; it requires `X` to be centred by `family.centre_columns`. A matrix
    `quadratic` adds coef' quadratic coef / 2.
    """

    family: Family
    X: Matrix
    predictor_penalty: Vector | None = None
    ridge: Vector | None = None
    ridge_centre: Vector | float = 0.0
    quadratic: Matrix | None = None

    def evaluate(self, coef: Vector, eta: Vector) -> tuple[float, Vector, Point]:
        """Return the objective, its gradient in `coef`, and the family's point."""
        point = self.family.evaluate(eta)
        gradient = linalg.rmatvec(self.X, self.compute_row_gradient(point))
        if self.ridge is not None:
            gradient += self.ridge * (coef - self.ridge_centre)
        if self.quadratic is not None:
            gradient += linalg.matvec(self.quadratic, coef)
        return self.compute_loss(coef, point), gradient, point

    def compute_loss(self, coef: Vector, point: Point) -> float:
        """Return the objective alone, which needs no product with `X`."""
        loss = point.loss
        if self.predictor_penalty is not None:
            loss += linalg.dot(self.predictor_penalty * point.eta, point.eta) / 2
        if self.ridge is not None:
            loss += linalg.dot(self.ridge, (coef - self.ridge_centre) ** 2) / 2
        if self.quadratic is not None:
            loss += linalg.dot(coef, linalg.matvec(self.quadratic, coef)) / 2
        return loss

    def compute_hessian(self, point: Point) -> Matrix:
        """Return the Hessian in the coefficients."""
        hessian = self.family.compute_information(self.X, point, self.predictor_penalty)
        if self.ridge is not None:
            hessian.flat[:: len(hessian) + 1] += self.ridge
        return hessian if self.quadratic is None else hessian + self.quadratic

    def compute_row_gradient(self, point: Point) -> Vector:
        """Return the gradient in `eta` of the loss and the predictor penalty."""
        return point.gradient if self.predictor_penalty is None else point.gradient + self.predictor_penalty * point.eta

    def compute_row_curvature(self, point: Point) -> Vector:
        """Return the Hessian diagonal in `eta` of the loss and the predictor penalty."""
        diagonal = self.family.compute_hessian_diagonal(point)
        return diagonal if self.predictor_penalty is None else diagonal + self.predictor_penalty
