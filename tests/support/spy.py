"""Records, for each task that gets a worker, the groups that the scheduler would have let it use."""

from tests.support.tasks import by_value


@by_value
def _install(dask_scheduler):
    import io
    import re

    import cloudpickle
    from distributed import SchedulerPlugin

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value):
            # xarray's last task carries the whole collection along, but runs none of it.
            is_collection = not isinstance(value, type) and hasattr(type(value), "__dask_graph__")
            return (str, ()) if is_collection else super().reducer_override(value)

    class Recorder(SchedulerPlugin):
        name = "spy"

        def __init__(self):
            self.seen = []

        def transition(self, key, start, finish, *args, **kwargs):
            if finish == "processing":
                task = dask_scheduler.tasks[key]
                allowed = dask_scheduler.valid_workers(task) or dask_scheduler.workers.values()
                groups = tuple(sorted({worker.extra["daskstack"]["group"] for worker in allowed}))
                # A pickled function holds its name, however deeply the task has wrapped it.
                Pickler(pickled := io.BytesIO()).dump(task.run_spec)
                self.seen.append((set(re.findall(rb"\x8c.([\w:]+)\x94", pickled.getvalue(), re.S)), groups))

    dask_scheduler.add_plugin(Recorder())


class Spy:
    def __init__(self, client):
        self._client = client

    def __enter__(self):
        self._client.run_on_scheduler(_install)
        return self

    def __exit__(self, *exception):
        self._seen = self._client.run_on_scheduler(
            lambda dask_scheduler: dask_scheduler.plugins.pop("spy").seen
        )

    def allowed_for(self, word):
        """The sets of groups that were open to the tasks which hold this word, such as a function's name."""
        return {tuple(groups) for names, groups in self._seen if word.encode() in names}
