"""The executor's tests of ops, gradients and architectures, with its programs on the GPU."""

from tests.executor.calls import test_architectures
from tests.executor.compiler import test_op_gradients, test_ops

pytestmark = test_ops.pytestmark

test_ops_match_eager = test_ops.test_ops_match_eager
test_architectures_match_eager = test_architectures.test_it_matches_eager_with_its_defaults
test_gradients_match_autograd = test_op_gradients.test_gradients_match_autograd
