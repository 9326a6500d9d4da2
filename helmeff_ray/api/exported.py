"""The verbs as the package exports them, for type checkers. At run time it imports each on first use."""

from helmeff_ray.api.capacity import capacity as _capacity
from helmeff_ray.api.compare import compare as _compare
from helmeff_ray.api.doctor import doctor as _doctor
from helmeff_ray.api.estimate import estimate as _estimate
from helmeff_ray.api.export import export as _export
from helmeff_ray.api.fetch import fetch as _fetch
from helmeff_ray.api.fit import fit as _fit
from helmeff_ray.api.hardware import hardware as _hardware
from helmeff_ray.api.import_ import import_ as _import_
from helmeff_ray.api.plan import plan as _plan
from helmeff_ray.api.predict import predict as _predict
from helmeff_ray.api.report import report as _report
from helmeff_ray.api.results import for_python
from helmeff_ray.api.run import run as _run
from helmeff_ray.api.simulate import simulate as _simulate
from helmeff_ray.api.stages import stages as _stages
from helmeff_ray.api.status import status as _status
from helmeff_ray.api.submit import submit as _submit
from helmeff_ray.api.tradeoff import tradeoff as _tradeoff
from helmeff_ray.api.utilization import utilization as _utilization

capacity = for_python(_capacity)
compare = for_python(_compare)
doctor = for_python(_doctor)
estimate = for_python(_estimate)
export = for_python(_export)
fetch = for_python(_fetch)
fit = for_python(_fit)
hardware = for_python(_hardware)
import_ = for_python(_import_)
plan = for_python(_plan)
predict = for_python(_predict)
report = for_python(_report)
run = for_python(_run)
simulate = for_python(_simulate)
stages = for_python(_stages)
status = for_python(_status)
submit = for_python(_submit)
tradeoff = for_python(_tradeoff)
utilization = for_python(_utilization)
