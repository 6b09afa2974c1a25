"""`samerun schema`."""

import json

from samerun.config import FileConfig


def schema() -> None:
    """Print the JSON Schema of config files, with which an editor can complete and check them."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    print(json.dumps(dialect | FileConfig.model_json_schema(), indent=2))
