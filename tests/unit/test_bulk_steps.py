"""Which steps of a large update go without checkpoints."""

from hypothesis import given
from hypothesis import strategies as st

from daskstack.deploy.bulk.steps import FEWEST, is_bulk, split

STACK = "daskstack:index:DaskStack"
MODEL = f"{STACK}$daskstack:index:ModelCluster"
DEPLOYMENT = "kubernetes:apps/v1:Deployment"
OURS = {"metadata": {"labels": {"daskstack/stack": "dev"}}}
CAREFUL = [
    f"{STACK}$pulumi-python:dynamic/daskstack:Authority",
    f"{STACK}$kubernetes:core/v1:Namespace",
    f"{STACK}$daskstack:index:GkeCluster$gcp:container/cluster:Cluster",
    f"{MODEL}$gcp:storage/bucketIAMMember:BucketIAMMember",
    f"{MODEL}$their:own:Component$kubernetes:core/v1:Secret",
    DEPLOYMENT,
]


def step(kind, name="a", op="create", inputs=OURS, **state):
    state |= {"custom": "index" not in kind.rpartition("$")[2], "inputs": inputs}
    return {
        "op": op,
        "urn": f"urn:pulumi:dev::ml::{kind}::{name}",
        "oldState" if op == "delete" else "newState": state,
    }


def fleet(op="create"):
    return [step(f"{MODEL}${DEPLOYMENT}", f"d{index}", op) for index in range(FEWEST)]


@given(
    st.lists(st.tuples(st.sampled_from(CAREFUL), st.sampled_from(["create", "update", "replace", "delete"]))),
    st.sampled_from(["create", "update", "delete"]),
)
def test_nothing_but_the_models_own_objects_goes_without_a_checkpoint(careful, op):
    others = [step(kind, f"c{index}", how) for index, (kind, how) in enumerate(careful)]
    plan = split([*others, *fleet(op)])
    assert not any(is_bulk(one["urn"]) for one in others)
    if any(how in ("replace", "delete") for _, how in careful):
        assert plan is None
    else:
        assert (plan.first, plan.rest) == ([one["urn"] for one in others], FEWEST)


def test_a_grant_brings_its_model_into_the_first_run():
    model = step(MODEL)
    grant = step(CAREFUL[3], parent=model["urn"])
    assert split([model, grant, *fleet()]).first == [grant["urn"], model["urn"]]


def test_pulumis_own_order_stays_where_ours_would_not_do():
    assert split(fleet()[1:]) is None
    assert split(fleet("same")) is None
    assert split([step(DEPLOYMENT, dependencies=[fleet()[0]["urn"]]), *fleet()]) is None
    assert split([step(f"{MODEL}$kubernetes:core/v1:Secret", inputs={"metadata": {}}), *fleet()]) is None
