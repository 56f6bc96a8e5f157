"""Typed options and requests, the `Looper`, and the engines that wrap or spread another."""

from .identity import LoadedModel as LoadedModel
from .identity import brief_identity as brief_identity
from .looper import Looper as Looper
from .looper import make_request as make_request
from .looper import start_engine as start_engine
from .options import EngineOptions as EngineOptions
from .options import ModelName as ModelName
from .protocol import Engine as Engine
from .protocol import final_step as final_step
from .protocol import wait_in_slices as wait_in_slices
from .store.database import default_store_path as default_store_path
