from .controller import SecondOpinionController

__all__ = ["SecondOpinionController"]
