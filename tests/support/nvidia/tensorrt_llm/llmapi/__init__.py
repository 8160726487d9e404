from tensorrt_llm.guided import GuidedDecodingParams
from tensorrt_llm.llmapi.llm_args import KvCacheConfig, NGramDecodingConfig
from tensorrt_llm.llmapi.mpi_session import MpiCommSession

__all__ = ["GuidedDecodingParams", "KvCacheConfig", "MpiCommSession", "NGramDecodingConfig"]
