"""The ordered dispatchers pass the suite that all dispatchers share."""

from moesaic.kernels.reference.invariant import InvariantKernels
from tests.models.ranks import on_ranks
from tests.models.test_dispatchers import LIMITS, folder, make_suites  # noqa: F401


def test_the_suite_passes(folder):  # noqa: F811
    def check(this_rank, store):
        suites = make_suites(this_rank, store, folder, [(4, 4), (4, 2), (1, 1)], InvariantKernels)
        outcomes = [outcome for suite in suites for outcome in suite.run(LIMITS)]
        assert [outcome for outcome in outcomes if outcome.fault] == []
        assert {outcome.dispatcher for outcome in outcomes} == {"ordered all-to-all", "ordered fixed, padded"}

    on_ranks(4, check)
