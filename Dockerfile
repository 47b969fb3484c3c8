# The one image: agent, controller and placeholder pods.
#   docker build -t REGISTRY/gpuyard:TAG .
# BASE needs Python 3.11 or later with venv, and glibc, which NVIDIA's libraries are built for.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY src /source/src
# Pods install nothing. Their root is read-only, so the bytecode is made
# here, in the form that is valid whatever times the files end up with.
RUN python3 -m venv /opt/gpuyard \
 && /opt/gpuyard/bin/pip install --no-cache-dir --no-compile \
        --constraint /source/constraints.txt '/source[eks,aks]' \
 && /opt/gpuyard/bin/pip uninstall --yes pip \
 && /opt/gpuyard/bin/python -m compileall -qf --invalidation-mode unchecked-hash /opt/gpuyard/lib

FROM ${BASE}
# Python's official images come without the standard library's bytecode.
RUN python3 -m compileall -q -x '/(tests?|lib2to3|site-packages)/' \
        "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
COPY --from=build /opt/gpuyard /opt/gpuyard
ENV PATH=/opt/gpuyard/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
USER 65534:65534
CMD ["gpuyard", "--help"]
