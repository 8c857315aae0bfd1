# The public names. `lazy_exports` reads this list too, and imports each name on first use.

from tpu_pools.automation.inline import InlineFleetStack as InlineFleetStack
from tpu_pools.automation.results import Event as Event
from tpu_pools.automation.results import SetResult as SetResult
from tpu_pools.automation.results import StackResult as StackResult
from tpu_pools.automation.stack import FleetStack as FleetStack
from tpu_pools.report.plan_data import Action as Action
from tpu_pools.report.plan_data import Change as Change
from tpu_pools.report.plan_data import Setting as Setting
from tpu_pools.report.plan_data import Totals as Totals
from tpu_pools.report.plan_data import Violation as Violation
