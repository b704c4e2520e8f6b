import onnxtrt
from onnxtrt.capture.tracing import code


def test_no_part_of_onnxtrt_is_taken_for_the_users_code():
    assert code.is_own_file(__file__) and not code.is_own_file(onnxtrt.__file__)
