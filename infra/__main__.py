"""The Pulumi program: builds the stack that stacks/<env>.yaml declares."""

import gc

import pulumi

from daskstack import DaskStackError
from daskstack.components import DaskStack, load_current_spec

# Nearly all that Pulumi's SDK allocates lives to the end, so looking for garbage often only costs time.
gc.set_threshold(200_000)

try:
    DaskStack(pulumi.get_stack(), load_current_spec()).export()
except DaskStackError as error:
    # Pulumi shows this one without a traceback.
    raise pulumi.RunError(str(error)) from None
