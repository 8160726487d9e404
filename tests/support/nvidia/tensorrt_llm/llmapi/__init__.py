from tensorrt_llm.llmapi.llm_args import KvCacheConfig, NGramDecodingConfig

__all__ = ["KvCacheConfig", "NGramDecodingConfig"]
