from handrail.media.timeline import PacketRun, Timeline, Timestamp


def make_timeline(times, keys, hidden=()):
    return Timeline([Timestamp(pts, pts in keys, pts not in hidden) for pts in times])


def test_groups_without_a_wanted_frame_are_left_out():
    timeline = make_timeline(range(40), keys={0, 10, 20, 30})
    assert timeline.plan([2, 5, 30]) == [PacketRun(range(6), (2, 5)), PacketRun(range(30, 31), (30,))]


def test_a_run_reaches_the_wanted_packet_that_is_stored_last():
    timeline = make_timeline([0, 3, 1, 2, 6, 4, 5], keys={0})
    assert timeline.plan([2, 3]) == [PacketRun(range(4), (2, 3))]


def test_a_frame_shown_before_its_key_frame_starts_from_the_group_before():
    timeline = make_timeline([0, 1, 2, 3, 6, 4, 5, 7], keys={0, 2, 6})
    assert timeline.plan([5]) == [PacketRun(range(2, 7), (5,))]
    assert timeline.plan([7]) == [PacketRun(range(4, 8), (7,))]
    assert timeline.plan([5, 6]) == [PacketRun(range(2, 7), (5, 6))]


def test_trimmed_frames_are_decoded_but_not_counted():
    timeline = make_timeline(range(-2, 3), keys={-2}, hidden={-2, -1})
    assert len(timeline) == 3
    assert timeline.plan([0]) == [PacketRun(range(3), (0,))]


def test_a_track_with_no_key_frame_is_decoded_from_its_start():
    assert make_timeline(range(5), keys=()).plan([3]) == [PacketRun(range(4), (3,))]
