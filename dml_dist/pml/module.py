"""What the modules that hold a pml loss share."""

from torch import Tensor
from torch.distributed import ProcessGroup

from ..base.autograd import Number
from ..objectives.routes import check_backend
from ..pipeline.call import Call, Inputs, Term
from ..pipeline.module import DistributedModule
from .arguments import PLAIN_CALL, Form
from .catalog import HAVE_A_TEMPERATURE, Loss
from .description import describe
from .parts import Part
from .routes import Options
from .terms import check_call, route_of, terms_of, warning_for


class PmlModule(DistributedModule):
    def __init__(
        self, efficient: bool, backend: str, group: ProcessGroup | None, timeout: float | None
    ) -> None:
        super().__init__(group, timeout)
        self.efficient = efficient
        self.backend = backend

    def _parts(self) -> list[Part]:
        raise NotImplementedError

    def _route_options(self) -> Options:
        return Options(bool(self.efficient), self.backend)

    def _options(self) -> dict[str, object]:
        efficient, backend, sharded = self._route_options()
        return {"efficient": efficient, "backend": backend} | ({"sharded": True} if sharded else {})

    def _terms(self) -> list[Term]:
        options = self._route_options()
        check_backend(options.backend)
        terms = []
        for part in self._parts():
            description, learned = describe(part.loss, part.miner)
            route = route_of(part, description, PLAIN_CALL, options, None)
            terms += terms_of(part, description, route, learned, ("embeddings",), PLAIN_CALL)
        return terms

    def _call_of(self, inputs: Inputs, form: Form, temperature: Number | None = None) -> Call:
        """`temperature`, if given, stands in for that of each loss that has one."""
        options = self._route_options()
        check_backend(options.backend)
        terms = []
        warning = None
        for part in self._parts():
            description, learned = describe(part.loss, part.miner)
            if temperature is not None and hasattr(part.loss, "temperature"):
                learned[part.loss, "temperature"] = temperature
            elif _has_a_tensor_temperature(part.loss):
                learned[part.loss, "temperature"] = self._checked_temperature(part.loss.temperature)
            route = route_of(part, description, form, options, inputs.type)
            check_call(part, route, inputs, form)
            terms += terms_of(part, description, route, learned, tuple(inputs.rows), form)
            warning = warning or warning_for(part, form)
        return Call(inputs, terms, warning)


def _has_a_tensor_temperature(loss: Loss) -> bool:
    """Only of pml's own classes is it known what that attribute means."""
    if type(loss) not in HAVE_A_TEMPERATURE:
        return False
    return isinstance(loss.temperature, Tensor) and loss.temperature.numel() == 1
