"""Pydantic AI's errors, as routes classify them and as the store keeps them."""

import pytest
from pydantic_ai import exceptions as errors

from forerun.failover import classify
from forerun.storage.codec.exceptions import capture, rebuild


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (errors.ModelOverloadedError("m", "busy", in_stream=True), "server"),
        (errors.ModelRateLimitError("m", "slow down"), "rate_limit"),
        (errors.ModelRequestTimeout("m", 5), "timeout"),
        (errors.ModelEmptyResponseError("m", "nothing"), "malformed"),
        (errors.ModelContextWindowExceededError("m", "long"), "too_long"),
        (errors.ModelFeatureUnsupportedError("m", "image_input", "no images"), "unsupported"),
        (errors.ModelSchemaTooComplexError("m", "deep"), "request"),
        (errors.ModelHTTPError(429, "m", {"code": "insufficient_quota"}), "quota"),
    ],
)
def test_routes_know_them(error, kind):
    assert classify(error).kind == kind


def test_an_error_that_shows_its_base_s_name_keeps_its_class():
    error = errors.ModelHTTPError.for_category(errors.ModelRateLimitError, status_code=429, model_name="m")
    assert type(rebuild(capture(error), importing=True)) is type(error)
