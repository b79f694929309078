"""The base class of the modules that hold a pml loss."""

from torch import Tensor
from torch.distributed import ProcessGroup

from ..base.autograd import Number
from ..pipeline.call import Call, Inputs, Numbering, Term
from ..pipeline.module import DistributedModule
from ..pipeline.routes import check_backend
from .arguments import PLAIN_CALL, CallSignature
from .parts import LossPart
from .routing.description import describe
from .routing.routes import Options, choose_route
from .terms import build_terms, check_call

MINER_BESIDE_A_QUEUE = (
    "A queue was given a DistributedMinerWrapper's tuples. They number the batch's rows, but a queue reads "
    "them as its own slots, as pml's does. Give the miner to the queue, as `miner=`."
)


class PmlModule(DistributedModule):
    def __init__(
        self, efficient: bool, backend: str, group: ProcessGroup | None, timeout: float | None
    ) -> None:
        super().__init__(group, timeout)
        self.efficient = efficient
        self.backend = backend

    def _parts(self) -> list[LossPart]:
        raise NotImplementedError

    def _route_options(self) -> Options:
        return Options(bool(self.efficient), self.backend)

    def _options(self) -> dict[str, object]:
        efficient, backend, sharded = self._route_options()
        return {"efficient": efficient, "backend": backend} | ({"sharded": True} if sharded else {})

    def _terms(self) -> list[Term]:
        return self._terms_for(PLAIN_CALL)

    def _build_call(
        self, inputs: Inputs, signature: CallSignature, temperature: Number | None = None
    ) -> Call:
        """`temperature`, if given, replaces that of each loss that has one."""
        terms = self._terms_for(signature, inputs, temperature)
        if signature.mined and any(term.numbering is Numbering.QUEUE_SLOTS for term in terms):
            self._warn_once(MINER_BESIDE_A_QUEUE)
        return Call(inputs, terms)

    def _terms_for(
        self, signature: CallSignature, inputs: Inputs | None = None, temperature: Number | None = None
    ) -> list[Term]:
        options = self._route_options()
        check_backend(options.backend)
        terms = []
        for part in self._parts():
            description, parameters = describe(part.loss, part.miner)
            part_options = options if part.queue is None else options._replace(sharded=part.queue.is_sharded)
            rows = inputs.type if inputs else None
            route = choose_route(description, part.mode, signature, part_options, rows)
            if inputs is not None:
                check_call(part, route, inputs, signature)
                own_temperature = part.loss.temperature if description.info.has_temperature else None
                if temperature is not None and hasattr(part.loss, "temperature"):
                    parameters[part.loss, "temperature"] = temperature
                elif isinstance(own_temperature, Tensor) and own_temperature.numel() == 1:
                    parameters[part.loss, "temperature"] = self._checked_temperature(own_temperature)
            names = tuple(inputs.rows) if inputs else ("embeddings",)
            terms += build_terms(part, description, route, parameters, names, signature)
        return terms
