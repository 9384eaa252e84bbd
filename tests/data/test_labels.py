import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from colofast.data import Clip, read_labels
from colofast.data.labels import write_labels

TABLE = "video,group,split,finding\na.mp4,p1,train,côlon\nsub/b.mp4,p2,val,None\nc.mp4,,,\n"
CLIPS = [
    Clip("a.mp4", "p1", {"finding": "côlon"}),
    Clip("sub/b.mp4", "p2", {"finding": "None"}, "val"),
    Clip("c.mp4", "c.mp4"),
]
SAVED_AS = {
    "plain": TABLE,
    "byte-order mark": "\ufeff" + TABLE,
    "windows": TABLE.replace("\n", "\r\n").replace("/", "\\"),
    "old mac": TABLE.replace("\n", "\r"),
    "semicolons": TABLE.replace(",", ";"),
    "sep line": "sep=;\n" + TABLE.replace(",", ";"),
    "tabs": TABLE.replace(",", "\t"),
    "padding": TABLE.replace(",", " ,\xa0"),
    "quoted": "".join(", ".join(f'"{cell}"' for cell in line.split(",")) + "\n" for line in TABLE.splitlines()),
    "title rows": "Our clips; 2024,,,\n,,,\n" + TABLE,
    "empty rows": TABLE.replace("\n", "\n,,,\n\n"),
    "empty columns": "".join(f",{line},,\n" for line in TABLE.splitlines()),
    "capitals": TABLE.replace("video,group,split,finding", "Video,GROUP,Split,Finding").replace("val", "Validation"),
    "another name for video": TABLE.replace("video", "File Name"),
    "decomposed accents": TABLE.replace("ô", "o\u0302"),
    "repeated header": TABLE.replace("c.mp4", "video,group,split,finding\nc.mp4"),
    "short rows": TABLE.replace("c.mp4,,,\n", "./c.mp4"),
}


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
    return read_labels(tmp_path / "labels.csv")


@pytest.mark.parametrize("name", SAVED_AS)
def test_same_rows_however_it_was_saved(tmp_path, name):
    assert read(tmp_path, SAVED_AS[name]) == CLIPS


def test_spelling_makes_no_new_class_or_group(tmp_path):
    clips = read(tmp_path, "video,group,finding,score\na,P1,Flat polyp,2\nb,p1,flat  polyp,2.0\nc,P1,flat polyp,2\n")
    assert {(clip.group, *clip.labels.values()) for clip in clips} == {("P1", "flat polyp", "2")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column called 'video'"),
        ("file,finding\na,b\n", "no column called 'video'"),
        ("video,finding\n", "no rows"),
        ("video,finding,Finding\na,b,c\n", "two columns are called 'finding'"),
        ("video,finding\na,polyp, large\n", "line 2: there are more cells than columns"),
        ('video,finding\na,"polyp\nb,normal\n', "never closed"),
        ("video,finding\na,b\n,polyp\n", "line 3: the video column is empty"),
        ("video,split\na,later\n", "line 2: the split is 'later'"),
    ],
)
def test_ambiguous_tables_are_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1)])
def test_another_encoding_is_not_guessed(tmp_path, encoding, line):
    with pytest.raises(ValueError, match=f"line {line}: .*CSV UTF-8"):
        read(tmp_path, TABLE, encoding)


CELLS = st.text("aé1 ,;\"'=+-@|", min_size=1).map(lambda cell: " ".join(cell.split())).filter(bool)


@settings(max_examples=60)
@given(st.lists(st.builds(Clip, CELLS, CELLS, st.fixed_dictionaries({"finding": CELLS})), min_size=1, max_size=3))
def test_written_tables_read_back_and_hold_no_formula(tmp_path_factory, clips):
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    write_labels(clips, path)
    assert read_labels(path) == clips
    cells = [cell for row in csv.reader(path.read_text("utf-8-sig").splitlines()) for cell in row]
    assert not [cell for cell in cells if cell.startswith(tuple("=+-@"))]
