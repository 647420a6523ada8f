"""`on` around classes, and together with `per_worker`."""

import dataclasses
import pickle
import uuid

import cloudpickle
import pytest

import daskstack
from daskstack import current_group, on
from tests.inprocess.model import CPU, GPU, HIGHMEM, Model


@on("gpu")
class Network:
    def __init__(self):
        self.made_on = current_group()

    def place(self):
        return self.made_on


class Subclass(Network):
    pass


@on("highmem")
class Moved(Network):
    pass


@dataclasses.dataclass
class Plain:
    made_on: str = dataclasses.field(default_factory=current_group)


@pytest.fixture(scope="module")
def client():
    with Model({"cpu": CPU, "gpu": GPU, "highmem": HIGHMEM}) as model:
        yield model.connect()


def test_a_decorated_class_stays_a_class():
    assert isinstance(Subclass(), Network) and type(pickle.loads(pickle.dumps(Network()))) is Network


def test_its_instances_and_its_subclasses_are_made_on_their_groups(client):
    places = [client.submit(kind).result().made_on for kind in (Network, Subclass, Moved)]
    assert places == ["gpu", "gpu", "highmem"]


def test_a_scripts_class_is_routed_by_value(client):
    @dataclasses.dataclass
    @on("gpu")
    class Local:
        made_on: str = dataclasses.field(default_factory=current_group)

    class Child(Local):
        pass

    assert client.submit(cloudpickle.loads(cloudpickle.dumps(Child))).result().made_on == "gpu"


def test_a_task_on_another_group_cannot_make_one(client):
    with pytest.raises(daskstack.RoutingError, match="Network must run on"):
        client.submit(lambda: Network()).result()


def test_routing_one_call_leaves_a_class_alone(client):
    assert [client.submit(one).result().made_on for one in (on("gpu")(Plain), Plain)] == ["gpu", "cpu"]


def test_its_actor_lives_on_its_group(client):
    assert client.submit(Network, actor=True).result().place().result() == "gpu"


@pytest.mark.parametrize("order", [1, -1])
def test_per_worker_and_on_go_together_in_either_order(client, order):
    def load():
        return current_group(), uuid.uuid4()

    for decorator in (on("gpu"), daskstack.per_worker)[::order]:
        load = decorator(load)
    first, second = (client.submit(load, pure=False).result() for _ in range(2))
    assert first == second and first[0] == "gpu"
