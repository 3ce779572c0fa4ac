# For CUDA:   docker build -t handrail:cuda .
# For a CPU:  docker build -t handrail:cpu --build-arg TORCH_INDEX=URL .   (PyTorch's index of CPU-only wheels)
# For SageMaker, add --target sagemaker to either.
# The CUDA libraries come in torch's wheels, so both have one base, and the host needs only the driver.
ARG PYTHON=python:3.11-slim-bookworm

FROM ${PYTHON} AS build
ARG TORCH_INDEX
RUN apt-get update && apt-get install --yes --no-install-recommends build-essential
RUN python -m venv /opt/handrail
ENV PATH=/opt/handrail/bin:$PATH PIP_NO_CACHE_DIR=1
RUN pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch torchvision torchcodec
COPY . /source
RUN pip install '/source[engine,onnx,otel,ray]'

FROM ${PYTHON} AS base
# Video handlers decode with FFmpeg's libraries, the kernels use OpenMP, and KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ffmpeg libgomp1 wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 handrail \
    && install -d -o handrail -g handrail /home/handrail/.cache \
    && echo 'PATH=/opt/handrail/bin:$PATH' > /etc/profile.d/handrail.sh # KubeRay starts a login shell
COPY --from=build /opt/handrail /opt/handrail
ENV PATH=/opt/handrail/bin:$PATH RAY_USAGE_STATS_ENABLED=0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /home/handrail
# With this file, a Ray head does not ask the clouds' metadata addresses where it runs.
RUN echo '{}' > ray_bootstrap_config.yaml

# SageMaker runs `IMAGE serve`, which replaces CMD. Its model folder is read-only, and empty if HF_MODEL_ID names the model.
FROM base AS sagemaker
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
EXPOSE 8080
ENTRYPOINT ["sh", "-c", "\
    if [ -n \"$(ls -A /opt/ml/model 2>/dev/null)\" ]; then export HF_MODEL_DIR=\"${HF_MODEL_DIR:-/opt/ml/model}\"; fi; \
    exec handrail \"$@\" --host 0.0.0.0 --port \"${SAGEMAKER_BIND_TO_PORT:-8080}\"", "handrail"]
CMD ["serve"]

FROM base
EXPOSE 8000 8001
ENTRYPOINT ["handrail"]
CMD ["serve", "--host", "0.0.0.0"]
