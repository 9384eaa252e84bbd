"""Who the patient is, and what may be a class. Every name and number here is invented."""

import itertools
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from colofast.data import Clip, attributes_of, hold_out, open_dataset
from colofast.data.patients import joined
from colofast.data.preparing import prepare
from tests.clips import files_in, flat_clip, write_frames
from tests.recordings import screen, tissue, write_video

SURNAMES = [
    "Abara",
    "Brandt",
    "Castillo",
    "Dubois",
    "Eriksen",
    "Fujita",
    "Gallo",
    "Haddad",
    "Ivanov",
    "Jansen",
    "Kowalski",
    "Larsen",
]
NAMES = [f"{given_name} {surname}" for given_name, surname in zip(itertools.cycle(["Ana", "Ben"]), SURNAMES)]
SMALL = {"height": 16, "width": 16, "frames": 2, "lossless": True, "progress": False}


def folders(root, names):
    for name in names:
        write_frames(root / name, flat_clip(2))
    return root


def with_table(root, header, cell, patients=6):
    """Two videos for each patient. `cell` gives the columns between `video` and `finding`."""
    folders(root, map(str, range(2 * patients)))
    rows = [f"{n},{cell(n // 2, n % 2)},{['polyp', 'normal'][n % 2]}" for n in range(2 * patients)]
    (root / "labels.csv").write_text("\n".join([f"video,{header},finding", *rows]))
    return root


def assert_in_pairs(dataset):
    groups = [clip.group for clip in dataset.clips]
    assert groups[::2] == groups[1::2] and len(set(groups)) == len(groups) // 2
    assert list(attributes_of(dataset.clips)) == ["finding"]


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        ("MRN,Patient Name,DOB", lambda n, _: f"{400100 + n},{NAMES[n]},1961-04-0{n + 1}"),
        *((name, lambda n, _: n) for name in ("Subject ID", "Patient No.", "Patient #", "PID", "case_id", "PatientID")),
        ("patient_name", lambda n, second: f'"{SURNAMES[n].upper()}, Jo"' if second else f"Jo {SURNAMES[n]}"),
        ("First name,Last name", lambda n, _: NAMES[n].replace(" ", ",")),
        ("patient", lambda n, second: f"00{n}" if second else n),
        ("patient", lambda n, second: f"P-0{n}" if second else f"p{n}"),
        ("mrn,exam id,endoscopist,age,notes", lambda n, second: f"{n},{2 * n + second},Dr Oak,{50 + n},seen today"),
        ("patient,Pathology No.,path", lambda n, second: f"{n},S21-{n}{second},polyp/{NAMES[n]}.mp4"),
        ("NHS number", lambda n, second: f"943 076 591{n}" if second else f"943076591{n}"),
        ("MRN", lambda n, second: f"MRN400{n}" if second else f"400{n}"),
        ("patient,Lead,Age", lambda n, second: f"{n},Dr {SURNAMES[second]},{90 + second}"),
        ("patient,Follow up", lambda n, _: f"{n},{'none' if n else 'see Mrs Doe'}"),
        ("patient,x,y", lambda n, second: f"{n},{NAMES[n]},0{n + 1}/03/2024"),
    ],
)
def test_the_patient_column_groups_and_no_identifier_is_a_class(tmp_path, header, cell):
    assert_in_pairs(open_dataset(with_table(tmp_path, header, cell)))


@pytest.mark.parametrize("cell", [lambda n, _: NAMES[n], lambda n, _: f"K{n}", lambda n, _: 7100200 + n])
def test_a_column_that_may_be_the_patient_must_be_named(tmp_path, cell):
    with_table(tmp_path, "Akte", cell)
    with pytest.raises(ValueError, match=r"--patient 'akte'.*--attributes.*--patient none"):
        open_dataset(tmp_path)
    assert_in_pairs(open_dataset(tmp_path, patient="Akte"))
    assert list(attributes_of(open_dataset(tmp_path, attributes=["akte"]).clips)) == ["akte"]
    assert list(attributes_of(open_dataset(tmp_path, patient="none").clips)) == ["finding"]


def test_a_table_that_names_no_patient_leaves_that_to_the_folders(tmp_path):
    videos = [f"{name}/{finding}/a" for finding in ("polyp", "normal") for name in NAMES[:3]]
    (folders(tmp_path, videos) / "labels.csv").write_text("\n".join(["video", *videos]))
    assert len({clip.group for clip in open_dataset(tmp_path).clips}) == 3


@pytest.mark.parametrize(
    "path",
    [
        "{finding}/{name}_2021030{visit}",
        "{finding}/400123{n}_{visit}",
        "{finding}/P0{n}_{visit}",
        "{finding}/2021/{name}/a",
    ],
)
def test_names_as_recorders_export_them(tmp_path, path):
    visits = list(enumerate(["polyp", "normal"]))
    folders(
        tmp_path,
        (path.format(finding=finding, visit=visit, n=n, name=NAMES[n]) for visit, finding in visits for n in range(4)),
    )
    groups = [clip.group for clip in open_dataset(tmp_path).clips]
    assert groups[:4] == groups[4:] and len(set(groups)) == 4


def test_padded_numbers_are_bare_names(tmp_path):
    folders(tmp_path, (f"{finding}/{n:06}" for finding in ("polyp", "normal") for n in range(4)))
    assert len({clip.group for clip in open_dataset(tmp_path).clips}) == 8


def test_a_column_added_to_a_prepared_table_is_judged(tmp_path):
    prepare(folders(tmp_path / "in", ["polyp/a", "normal/b"]), tmp_path / "out", **SMALL)
    table = tmp_path / "out/labels.csv"
    table.write_text("\n".join(map(",".join, zip(table.read_text().splitlines(), ["MRN", "1", "2"], strict=True))))
    assert list(attributes_of(open_dataset(tmp_path / "out").clips)) == ["label"]


def test_classes_stay_classes(tmp_path):
    grades = lambda n, second: f"{['control', 'polyp'][second]},{n},{['Olympus Evis', 'Fuji Eluxeo'][n % 2]}"  # noqa: E731
    dataset = open_dataset(with_table(tmp_path, "case,bbps,tower", grades))
    assert list(attributes_of(dataset.clips)) == ["bbps", "case", "finding", "tower"]


@pytest.mark.parametrize(
    ("header", "cell", "message"),
    [
        ("patient", lambda n, second: "" if second else n, "no patient on lines 3, 5, 7"),
        ("patient", lambda n, _: f"1.2345{n}E+11", "has rounded the patient"),
        ("initials", lambda n, _: f"{SURNAMES[n][0]}B", "cannot tell whether the column"),
        ("patient,subject id", lambda n, second: f"{n},{n + second}", "name the patient's with --patient"),
    ],
)
def test_unclear_patients_are_refused(tmp_path, header, cell, message):
    with pytest.raises(ValueError, match=message):
        open_dataset(with_table(tmp_path, header, cell))


@pytest.mark.parametrize(
    "people",
    [
        NAMES,
        SURNAMES,
        NAMES[:3],
        SURNAMES[:3],
        [f"{name}_polyp" for name in NAMES],
        [str(400100 + n) for n in range(3)],
    ],
)
def test_folders_that_may_be_people_must_be_named(tmp_path, people):
    folders(tmp_path, (f"{name}/{video}" for name in people for video in "ab"))
    with pytest.raises(ValueError, match=r"--patient folder.*--attributes label"):
        open_dataset(tmp_path)
    clips = open_dataset(tmp_path, patient="folder").clips
    assert {clip.group for clip in clips} == set(people) and not attributes_of(clips)
    assert set(attributes_of(open_dataset(tmp_path, attributes=["label"]).clips)["label"]) == set(people)


@pytest.mark.parametrize(
    ("classes", "each"),
    [(["Mallory Weiss", "Schatzki Ring"], 6), (["polyp", "ulcer", "normal", "colitis", "cancer", "x"], 1)],
)
def test_class_folders_need_no_option(tmp_path, classes, each):
    folders(tmp_path, (f"{name}/{number}" for name in classes for number in range(each)))
    assert set(attributes_of(open_dataset(tmp_path).clips)["label"]) == set(classes)


@pytest.mark.parametrize(
    ("first", "second", "are_one"),
    [
        ("polyp/patient07/a", "normal/patient07/b", True),
        ("polyp/Doe Jane/a", "normal/DOE_JANE/b", True),
        ("polyp/007/a", "normal/7/a", True),
        ("polyp/MRN4000_a", "normal/mrn4000_b", True),
        ("patient1/a", "patient1/b", True),
        ("patient07_001", "patient07_002", True),
        ("polyp/P07", "normal/P07", True),
        ("polyp/4000123", "normal/4000123", True),
        ("polyp/doe/pt1", "polyp/roe/pt1", False),
        ("polyp/1", "normal/1", False),
        ("polyp/videos/a", "polyp/videos/b", False),
        ("polyp/patient1/a", "normal/patient10/a", False),
    ],
)
def test_a_patient_is_followed_across_folders(tmp_path, first, second, are_one):
    assert (len({clip.group for clip in open_dataset(folders(tmp_path, [first, second])).clips}) == 1) == are_one


@pytest.mark.parametrize("ending", ["", "/a"])
def test_a_patient_in_two_split_folders_is_refused(tmp_path, ending):
    folders(tmp_path / "in", (f"{name}{ending}" for name in ("train/polyp/patient00", "test/polyp/patient00")))
    with pytest.raises(ValueError, match="more than one split"):
        hold_out(open_dataset(tmp_path / "in").clips)
    with pytest.raises(ValueError, match="more than one split"):
        prepare(tmp_path / "in", tmp_path / "out", **SMALL)


def test_copies_and_exports_of_a_recording_are_one_patient(tmp_path):
    frames = screen(tissue(60, speed=3))
    shutil.copy(write_video(tmp_path / "0.mp4", frames), tmp_path / "1.mp4")
    write_video(tmp_path / "2.avi", frames[:, ::2, ::2], codec="mpeg4")
    write_video(tmp_path / "3.mkv", frames[9:], crf="32")
    write_frames(tmp_path / "4", frames[::2])
    for seed in 5, 6:  # other patients, behind the same border and text
        write_video(tmp_path / f"{seed}.mp4", screen(tissue(60, seed=seed, speed=3)))
    with pytest.warns(UserWarning, match="copies of one recording"):
        assert [clip.group for clip in open_dataset(tmp_path).clips] == ["0.mp4"] * 5 + ["5.mp4", "6.mp4"]


@given(st.lists(st.tuples(st.sampled_from("abcdefg"), st.integers(0, 6))))
def test_joining_gives_the_connected_groups_in_any_order(links):
    clips = [Clip(name, name) for name in "abcdefg"]
    groups = {clip.video: clip.group for clip in joined(clips, links)}
    assert joined(clips, links[::-1]) == joined(clips, links)
    assert all(groups[a] == groups[b] for (a, key), (b, other) in itertools.product(links, links) if key == other)
    assert all(groups[name] == name for name in groups.keys() - dict(links).keys())


@pytest.mark.parametrize("options", [{}, {"overwrite": True, "height": 8, "width": 8}])
def test_adding_videos_moves_no_split(tmp_path, options):
    def splits(numbers, **options):
        for n in numbers:
            write_frames(tmp_path / "in" / ["polyp", "normal"][n % 2] / str(n), flat_clip(2, (200 + n, 60, 30)))
        return {clip.group: clip.split for clip in prepare(tmp_path / "in", tmp_path / "out", **SMALL | options).clips}

    before, after = splits(range(20)), splits(range(20, 30), **options)
    assert before.items() <= after.items()
    assert [list(after.values()).count(split) for split in ("train", "val", "test")] == [21, 3, 6]


def test_a_video_that_would_join_two_splits_is_refused(tmp_path):
    videos = folders(tmp_path / "in", (f"polyp/patient{n}/a" for n in range(10)))
    by_split = {clip.split: clip.group for clip in prepare(videos, tmp_path / "out", **SMALL).clips}
    for split in "train", "test":
        write_frames(videos / by_split[split] / "new", tissue(4, 96, 96))
    before = files_in(tmp_path / "out")
    with pytest.raises(ValueError, match=r"a split is never moved.*without polyp/patient\d/new"):
        prepare(videos, tmp_path / "out", overwrite=True, **SMALL)
    assert files_in(tmp_path / "out") == before
