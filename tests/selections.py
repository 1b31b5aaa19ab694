"""Random parameterizations, and what it means for two to behave the same."""

import jax
import numpy as np
from hypothesis import strategies as st

import leafwise as lw


@lw.model
class Peak:
    height: object
    widths: object
    profile: str = lw.static(default="gauss")


lower, upper = st.floats(-9, 0.125), st.floats(1, 9)
entrywise = st.one_of(
    st.builds(lw.Bounds, st.none() | lower, st.none() | upper),
    st.builds(lw.Sigmoid, lower, upper),
    st.sampled_from([None, lw.Exp(), lw.Softplus(), lw.Identity()]),
)
on_vectors = st.builds(lw.Bounds, lower, st.lists(upper, min_size=3, max_size=3)) | st.sampled_from(
    [lw.Ordered(), lw.Simplex()]
)
ties = st.builds(lw.Tie, st.sampled_from(["peak.height", "peak.widths[1]", "n"]), upper, lower)


@st.composite
def selections(draw, constraints=entrywise, ties=ties):
    """A model, and a parameterization within whose domain it lies."""
    widths = np.array([0.25, 0.3125, 0.4375], draw(st.sampled_from(["float32", "float64"])))
    model = {"peak": Peak(0.5, widths), "cov": np.eye(2), "tail": np.full(2, 0.5), "n": 3}
    free = {"peak.height": draw(constraints), "peak.widths": draw(constraints | on_vectors)}
    free |= {"cov": lw.PositiveDefinite()} if draw(st.booleans()) else {}
    free |= {"tail[0]": draw(constraints), "tail[1]": draw(constraints)}
    tied = draw(st.dictionaries(st.sampled_from(["tail[0]", "tail[1]"]), ties))
    fixed = draw(st.lists(st.sampled_from(["peak.height", "tail[0]", "cov"]), max_size=1))
    return model, lw.Parameterization(model, free, fixed=fixed, tied=tied)


def assert_same_behaviour(copy, original, model):
    """The same keys, limits and mapping, also once what was fixed is freed."""
    for q, p in ((copy.free("peak"), original.free("peak")), (copy, original)):
        assert (q, hash(q), q.names, repr(q)) == (p, hash(p), p.names, repr(p))
        charts = q._selection.solver_chart, p._selection.solver_chart
        assert charts[0].key == charts[1].key
        for aspect in ("box", "domain", "curved", "logarithmic"):
            np.testing.assert_array_equal(*(getattr(chart, aspect) for chart in charts))
    vector = np.linspace(-1, 2, p.size)

    def mapping(p):
        def everything(vector):
            return p.from_vector(model, vector), p.log_det_jacobian(vector), p.to_vector(model)

        trace = jax.make_jaxpr(everything)(vector)
        return str(trace), [np.asarray(const).tolist() for const in trace.consts]

    assert mapping(copy) == mapping(original)
