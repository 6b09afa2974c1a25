"""`samerun schema`."""

import json

from samerun.config import FileConfig


def schema() -> None:
    """Print the JSON Schema of config files, with which an editor can complete and check them."""
    print(
        json.dumps(
            {"$schema": "https://json-schema.org/draft/2020-12/schema"} | FileConfig.model_json_schema(), indent=2
        )
    )
