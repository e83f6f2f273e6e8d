# From the repository's root: docker build -f image/operator.Dockerfile .
# BASE is any Debian or Ubuntu whose python3 is 3.11 or later.
ARG BASE=debian:bookworm-slim
FROM ${BASE}

RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates python3-venv \
 && rm -rf /var/lib/apt/lists/* \
 && python3 -m venv /opt/dpojob
ENV PATH=/opt/dpojob/bin:$PATH PYTHONUNBUFFERED=1

COPY constraints.txt pyproject.toml image/requirements.py /src/
RUN python /src/requirements.py /src/pyproject.toml operator > /src/requirements.txt \
 && pip install --no-cache-dir --constraint /src/constraints.txt --requirement /src/requirements.txt

COPY . /src
RUN pip install --no-cache-dir --no-deps /src

# kopf looks up the user's name, and this uid has none.
ENV USER=dpojob
USER 10001:10001
ENTRYPOINT ["python", "-m", "dpojob_operator"]
