"""The Pulumi program: builds the stack that stacks/<env>.yaml declares."""

import pulumi

from daskstack import DaskStackError
from daskstack.components import DaskStack, load_current_spec

try:
    DaskStack(pulumi.get_stack(), load_current_spec()).export()
except DaskStackError as error:
    # Pulumi shows this one without a traceback.
    raise pulumi.RunError(str(error)) from None
