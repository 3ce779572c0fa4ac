import pytest

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Failure, Reply, Text
from handrail.core.requests import HandlerRequest
from handrail.core.runtime import Call


def test_nothing_follows_the_end_of_a_call():
    replies = []
    call = Call(3, HandlerRequest(b""), replies.append)
    call.send(Text("a"))
    call.fail(HandrailError("no", ErrorCode.USER_CODE))
    call.send(Text("b"))
    call.finish()
    assert replies == [Reply(3, Text("a"), False), Reply(3, Failure("no", ErrorCode.USER_CODE), True)]


def test_a_call_whose_result_cannot_be_sent_can_still_fail():
    replies = []

    def deliver(reply):
        if isinstance(reply.content, Text):
            raise TypeError
        replies.append(reply)

    call = Call(3, HandlerRequest(b""), deliver)
    with pytest.raises(TypeError):
        call.finish(Text("a"))
    call.fail(HandrailError("no"))
    assert replies == [Reply(3, Failure("no", ErrorCode.INVALID), True)]
