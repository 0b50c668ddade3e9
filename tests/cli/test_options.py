from datetime import datetime, timedelta, timezone

import click
import pytest

from otel_prefilltap._cli.options import when as moment


@pytest.mark.parametrize(
    ("text", "in_utc"),
    [("07:58", "07:58:00"), ("7:58:30", "07:58:30"), ("23:59 utc", "23:59:00"), ("01:00+02:00", "23:00:00")],
)
def test_a_time_of_day_is_its_latest_occurrence(text, in_utc):
    found = moment(text)

    assert f"{found:%H:%M:%S}" == in_utc
    assert timedelta(0) <= datetime.now(timezone.utc) - found < timedelta(days=1, minutes=1)


@pytest.mark.parametrize("text", ["2026-05-01T14:00", "2026-05-01 14:00:00Z", "2026-05-01t16:00+02:00"])
def test_a_date_and_time_is_utc_unless_it_has_an_offset(text):
    assert moment(text) == datetime(2026, 5, 1, 14, tzinfo=timezone.utc)


@pytest.mark.parametrize("text", ["25:00", "01/02/2026", "15", ""])
def test_what_is_no_time_or_could_be_two_is_refused(text):
    with pytest.raises(click.BadParameter, match="neither an age"):
        moment(text)
