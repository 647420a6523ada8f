name: daskstack
description: Dask schedulers and worker groups, one stack for each file in stacks/
runtime: python
main: infra/
stackConfigDir: stacks
