"""An objective for testing an algorithm without JAX."""

from gradfit._tracing.flat_objective import FlatObjective


class FirstOrderObjective(FlatObjective):
    def __init__(self, function, gradient):
        self.function, self.gradient = function, gradient

    def value_and_grad(self, params):
        return float(self.function(params)), self.gradient(params)

    def hessian_vector_product(self, params, vector):
        raise AssertionError("this method must use only first derivatives")
