"""Variables that the SDK takes, or only warns of."""

from tests.hosts.runner import Scenario

CODE = "instrument(); call(); say(flush(15))"

SCENARIOS = [
    *(
        Scenario(
            f"the gRPC endpoint {scheme}",
            CODE,
            arrive="acme",
            collector=collector,
            variables={
                "OTEL_EXPORTER_OTLP_ENDPOINT": scheme + "{address}",
                "OTEL_EXPORTER_OTLP_INSECURE": "true",
            },
        )
        for scheme, collector in [("dns:///", "grpc"), ("grpc://", "grpc"), ("unix://", "unix")]
    ),
    *(
        Scenario(f"{name}={value}", CODE, arrive="acme", warns=name, variables={name: value})
        for name, value in {
            "OTEL_EXPORTER_OTLP_COMPRESSION": "zstd",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "10s",
            "OTEL_BSP_MAX_QUEUE_SIZE": "many",
        }.items()
    ),
]
