"""What the modules that hold a pml loss share."""

from typing import Any

from torch.distributed import ProcessGroup

from ..pipeline.inputs import Inputs, Term
from ..pipeline.module import DistributedModule
from .arguments import PLAIN_CALL, Form
from .routes import Options
from .terms import Part, terms_of


class PmlModule(DistributedModule):
    def __init__(
        self, efficient: bool, backend: str, group: ProcessGroup | None, timeout: float | None
    ) -> None:
        super().__init__(group, timeout)
        self.efficient = efficient
        self.backend = backend

    def _parts(self) -> list[Part]:
        raise NotImplementedError

    def _options(self) -> dict[str, Any]:
        return {"efficient": bool(self.efficient), "backend": self.backend}

    def _terms(self, inputs: Inputs | None = None, form: Form = PLAIN_CALL, **replaced: Any) -> list[Term]:
        return terms_of(self._parts(), Options(**self._options()), inputs, form, **replaced)
