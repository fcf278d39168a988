import gzip
import re

import numpy as np
import pytest

from torchdelta.demo.logs import LogError, read_log, synthetic_log
from torchdelta.errors import TorchDeltaError

HEADER = "user,item,rating,time\n"
BODY = "ann,07,4.5,30\nbob,7,2,10\nann,7,3,20\ncy,07,1,20\n"
LOG = HEADER + BODY
IN_TIME_ORDER = ([0, 1, 2, 1], [0, 0, 1, 1], [2, 3, 1, 4.5])
IN_FILE_ORDER = ([0, 1, 0, 2], [0, 1, 1, 0], [4.5, 2, 3, 1])


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "log.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_log(path, **options)

    return read


def values(log):
    return log.users.tolist(), log.items.tolist(), log.ratings.tolist()


def columns(text, *order):
    rows = [line.split(",") for line in text.splitlines()]
    return "".join(",".join(row[at] for at in order) + "\n" for row in rows)


def timed(*times):
    """A log whose ratings number its rows, so that they show the order after sorting."""
    return HEADER + "".join(f'u,i,{at},"{time}"\n' for at, time in enumerate(times))


def test_types_and_counts(read):
    log = read(LOG)
    assert (log.users.dtype, log.items.dtype, log.ratings.dtype) == (np.int64, np.int64, np.float32)
    assert (log.num_users, log.num_items, log.rows, log.skipped) == (3, 2, 4, 0)


FORMS = {
    "plain": lambda text: text,
    "double colons": lambda text: text.replace(",", "::"),
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "decimal comma": lambda text: text.replace(",", ";").replace(".", ","),
    "spaces": lambda text: text.replace(",", " , "),
    "bom and crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "utf-16": lambda text: text.encode("utf-16"),
    "cp1252": lambda text: text.replace("ann", "é").replace("bob", "è").encode("cp1252"),
    "two spellings of an accent": lambda text: text.replace("ann", "é", 1).replace(
        "ann", "e\u0301"
    ),
    "full width": lambda text: text.replace("4.5", "\uff14\uff0e\uff15"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n  \n,,,\n"),
    "all quoted": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
    "hard ids": lambda text: text.replace("ann", '"a;b;c::d,\n""e"""'),
    "trailing delimiter": lambda text: text.replace("\n", ",\n"),
    "titles": lambda text: "Ratings,,,\n# Exported: 2024-01-31\nOur shop, May 3, 2024\n\n" + text,
}


@pytest.mark.parametrize("text", [LOG, BODY], ids=["header", "no header"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_alike(read, form, text):
    log = read(FORMS[form](text))
    assert (values(log), log.skipped) == (IN_TIME_ORDER, 0)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("userId,movieId,Rating,Timestamp (s)\n" + BODY, {}),
        ("Kunde,Artikel,Note,Datum\n" + BODY, {}),
        ("user,game,hours,time\n" + BODY, {}),
        ("Exported,2024-01-31,,\n" + LOG, {}),
        (columns(LOG, 3, 2, 1, 0), {}),
        (columns(BODY, 1, 0, 2, 3), {"user": "2", "item": "1"}),
        (
            columns("Who,What,How good,When\n" + BODY, 3, 2, 1, 0),
            {"user": "who", "item": "What", "rating": "how_good", "time": "1"},
        ),
        (LOG.replace(",", "|"), {"delimiter": "|"}),
        (LOG.replace(",", "\t"), {"delimiter": "tab"}),
        (LOG.replace(",", "\t"), {"delimiter": r"\t"}),
    ],
)
def test_columns_by_name_position_or_flag(read, text, options):
    assert values(read(text, **options)) == IN_TIME_ORDER


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (columns(BODY, 0, 1, 2), {}),
        (columns(BODY, 0, 1, 2).replace("\n", ",\n"), {}),
        ("user,item,rating,price\n" + BODY, {}),
        (LOG, {"time": "none"}),
    ],
)
def test_file_order_without_a_time(read, text, options):
    assert values(read(text, **options)) == IN_FILE_ORDER


def test_equal_times_keep_file_order(read):
    log = read(timed(*[1, 0] * 300))
    assert log.ratings.tolist() == [*range(1, 600, 2), *range(0, 600, 2)]


@pytest.mark.parametrize("header", [HEADER, ""])
def test_rows_without_an_id_are_skipped_and_counted(read, header):
    log = read(header + ",7,5,1\nNULL,7,5,1\n" + BODY + "dee, ,?,?\nTotal,,10.5,\n")
    assert (values(log), log.rows, log.skipped) == (IN_TIME_ORDER, 4, 4)


@pytest.mark.parametrize(
    ("late", "early", "date_format"),
    [
        ("1700000000000000001", "1700000000000000000", None),
        ("45366.5", "9.25", None),
        ("1,365,029,107", "999,029,107", None),
        ("1.365.029.107", "999.029.107", None),
        ("2024-01-02 00:00:01", "2024-01-02", None),
        ("2024-01-02T09:00:00Z", "2024-01-02T10:00:00+02:00", None),
        ("2024-01-02 09:00:00 UTC", "2024-01-02 10:00:00 +0200", None),
        ("2024/10/1", "2024/9/30", None),
        ("01.02.2024", "31.01.2024", None),
        ("1/31/2024 1:00 PM", "1/31/2024 11:00:30 AM", None),
        ("2/1/2024 0:01", "1/31/2024", None),
        ("1/31/24 9:00 GMT+0100", "1/31/24 9:30 GMT+0200", None),
        ("1/31/77", "1/31/70", None),
        ("1/31/24 9:00 UTC", "1/31/24 10:00 UTC +02:00", None),
        ("1/9/12", "18/8/11", None),
        ("01-Feb-24", "30-Jan-24", None),
        ("Thu, 1st Feb 2024", "Wed, 31st Jan 2024", None),
        ("1 Feb 2024", "2 Jan 2024", None),
        ("February 1, 2024", "January 2, 2024", None),
        ("01/02/2024 10:00", "02/01/2024 10:00", "%d/%m/%Y"),
        ("02/01/2024 10h", "01/02/2024 10h", "%m/%d/%Y %Hh"),
        ("01022024", "02012024", "%d%m%Y"),
    ],
)
def test_times(read, late, early, date_format):
    assert read(timed(late, early), date_format=date_format).ratings.tolist() == [1, 0]


REFUSALS = [
    ("", {}, ": the file is empty"),
    (",,,\n", {}, ": the file has only empty fields"),
    (gzip.compress(LOG.encode()), {}, "line 1: binary data"),
    ("\n" + HEADER, {}, "line 2: no data follows the header"),
    ("\n1 2 3\n", {}, "line 2: no '::', comma, semicolon or tab .* --delimiter"),
    ("1,2,3;4;5\n", {}, "line 1: ';' and ',' split the rows equally well.* --delimiter"),
    ("a,b,c\nd,e,f\n", {}, "line 1: no row has a user, an item and a numeric rating"),
    (LOG, {"delimiter": ";"}, "line 1: no row has .* --delimiter"),
    (LOG, {"delimiter": ""}, "'' cannot separate fields. Check --delimiter"),
    (LOG + '"dee,7,1,5\n' + BODY, {}, "line 6: the quoting is broken"),
    (LOG + "dee,7\n", {}, "line 6: expected 4 fields in the row, found 2"),
    (LOG + "dee,7,4,5,50\n", {}, "line 6: expected 4 fields in the row, found 5. Quote"),
    ((LOG + "dee,7,4,5,50\n").replace("\n", ",\n"), {}, "line 6: expected 5 fields .* found 6"),
    ("ann,7,good,5\n" + BODY, {}, "line 1: the rating 'good' in column 3 is not a .*--rating"),
    ("ann,7,,5\n" + BODY, {}, "line 1: the rating '' in column 3"),
    (HEADER + '\n"a\nb",7,1,5\n,7,1,5\nc,7,nan,5\n', {}, "line 6: the rating 'nan'"),
    (LOG + "dee,7,1e99,5\n", {}, "line 6: the rating '1e99' in column 3 is not a finite"),
    (LOG + 'dee,7,"1,234",5\n', {}, "line 6: .* may mark decimals or thousands"),
    (HEADER + ",7,1,5\n", {}, "line 2: no row has both a user and an item"),
    (LOG, {"user": "who"}, r"line 1: --user 'who' is no column. Give one of \['user', "),
    (BODY, {"time": "0"}, "--time '0' is no column. Give a position from 1 to 4"),
    (BODY, {"user": "1", "item": "1"}, "column 1 is chosen twice. Give --item"),
    (BODY, {"user": "2"}, "cannot tell which .* is the item. Pass --item"),
    ("user,item,rating,score\n" + BODY, {}, r"3 \('rating'\) and 4 \('score'\) .* --rating"),
    ("item,who,rating,time\n" + BODY, {}, "is the user. Pass --user"),
    ("1,2,1700000000,5\n", {}, "is the rating. Pass --rating"),
    ("0,1,2,5,1700000000\n", {}, "column 5 may be the time. Pass --time 5 or --time none"),
    (timed("5", ""), {}, "line 3: the time '' in column 4"),
    (timed("2024-01-31", "now"), {}, "line 3: the time 'now' .* does not fit '%Y-%m-%d'"),
    (timed("2024-01-31", "2024-02-30"), {}, "line 3: the time '2024-02-30'"),
    (timed("2024-01-31 25:00"), {}, "line 2: .* no known time of day"),
    (timed("13/01/2024", "01/13/2024"), {}, "line 3: .* does not fit '%d/%m/%Y'"),
    (timed("1/31/2024 9:00 CST"), {}, "line 2: .* CST' in column 4 has no known time of day"),
    (timed("31 Jan 2024", "March 2024"), {}, "line 3: .* does not fit '%d %b %Y'"),
    (timed("31.01.24"), {}, "ambiguous. Pass --date-format '%y.%m.%d' or --date-format '%d.%m.%y'"),
    (timed("31 Jan 2024", "01/02/2024"), {}, "line 3: .* is ambiguous"),
    (timed("31/01/2024", "31/01/224"), {}, "line 3: .* does not fit"),
    (timed("31/01/2024 10:00 11:00"), {}, "line 2: .* 11:00' in column 4 has no known time of day"),
    (timed("Monday"), {}, "line 2: .* is no known date.* --date-format"),
    (timed("01/02/2024"), {"date_format": "%d%d"}, "line 2: .* does not fit '%d%d'"),
    (
        timed("01/01/2024", "01/02/2024"),
        {},
        "line 3: the time '01/02/2024' in column 4 is ambiguous. "
        "Pass --date-format '%d/%m/%Y' or --date-format '%m/%d/%Y'",
    ),
]


@pytest.mark.parametrize(("content", "options", "message"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_refusals_give_the_file_the_line_and_the_cause(read, tmp_path, content, options, message):
    with pytest.raises(LogError, match=message) as caught:
        read(content, **options)
    assert str(caught.value).startswith(str(tmp_path / "log.csv"))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), ("", "Is a directory")])
def test_a_path_that_is_no_file(tmp_path, name, cause):
    with pytest.raises(TorchDeltaError, match=f"{cause}.* --data"):
        read_log(tmp_path / name)


def test_labels(read):
    log = read("a,x,1\nb,x,3.3\nc,x,5\n")
    assert log.labels().dtype == np.float32
    assert log.labels().tolist() == log.labels(3.3).tolist() == [0, 1, 1]
    assert log.labels(4).tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("ratings", "threshold", "message"),
    [
        ("001", None, "every rating is at or above 0.* --threshold above 0 and at most 1"),
        ("123", 4, "no rating is at or above 4.* --threshold above 1 and at most 3"),
        ("555", None, "every rating is 5, so no --threshold"),
    ],
)
def test_labels_of_one_kind_are_refused(read, ratings, threshold, message):
    log = read("".join(f"u,i,{rating}\n" for rating in ratings))
    with pytest.raises(LogError, match=message):
        log.labels(threshold)


def test_the_synthetic_log_depends_only_on_its_seed():
    assert values(synthetic_log(500, seed=1)) == values(synthetic_log(500, seed=1))
    assert values(synthetic_log(500, seed=1)) != values(synthetic_log(500, seed=2))


def test_the_synthetic_log_is_dense_skewed_and_balanced():
    log = synthetic_log()
    assert log.rows == 60_000
    assert 0.5 <= log.labels().mean() < 0.65
    for codes, count, about in (log.users, log.num_users, 20e3), (log.items, log.num_items, 10e3):
        uses = np.sort(np.bincount(codes))
        assert len(uses) == count == pytest.approx(about, rel=0.1)
        assert uses[0] >= 1
        assert uses[-count // 10 :].sum() > log.rows / 2
