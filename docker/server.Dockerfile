# Builds engines and serves them. One image does both, because an engine loads only in the very
# TensorRT-LLM that built it.
#   docker build -f docker/server.Dockerfile -t headrace-server .
FROM nvcr.io/nvidia/tritonserver:26.07-trtllm-python-py3
RUN apt-get update && apt-get install -y --no-install-recommends libnghttp2-14 \
    && rm -r /var/lib/apt/lists/*
COPY . /source
# The image's `openai` is too old for its own tensorrt_llm to import. NVIDIA's builds of the
# packages named below must stay as they are. The built-in engine needs a newer llguidance than
# tensorrt_llm pins, which imports it but is set to use xgrammar.
RUN pip list --format=freeze | grep -iE '^(torch|numpy|tensorrt[a-z_-]*)==' > /tmp/kept.txt \
    && pip install --no-cache-dir -c /tmp/kept.txt '/source[build,tensorrt]' 'openai>=2,<3' \
    && pip install --no-cache-dir --no-deps 'llguidance>=1.9,<2' \
    && install /source/docker/server-entrypoint.sh /usr/local/bin/ \
    && rm -r /source /tmp/kept.txt
ENV HEADRACE_STORE=/store
EXPOSE 8000 8001 8002
ENTRYPOINT ["server-entrypoint.sh"]
CMD ["repository", "launch", "--host", "0.0.0.0"]
