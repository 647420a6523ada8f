"""Stack files from other tools' declarations: the Dask Helm chart's, and the dask-kubernetes operator's."""

from daskstack.importing.conversion import Converted, convert

__all__ = ["Converted", "convert"]
