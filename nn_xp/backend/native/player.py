"""The native loop that plays a table of calls, step after step.

Each phase of each step is a turn, and is cut into parts. A thread claims its own part, and then any
that nobody has begun, so a thread that gets no time on a crowded machine holds nobody up.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from .calls import word
from .compiler import Processor
from .ir import FLAG, INDEX, POINTER, Code, Type, Value, Variable

# The board that the threads share, as indices of 64-bit words. What they write to has cache lines
# of its own. They play up to `TURNS`, and a turn plus `OFFSET` is its place in the replay.
TURNS, OFFSET, PARTS, PHASES, PHASE_TABLE, CALL_TABLE = range(6)
LINE = 16
PARTS_DONE, CLAIMS = LINE, 2 * LINE
# Looks at the board before a thread gives up its core: some tens of microseconds if it waits for
# another. Between replays it stays longer, since waking it would take as long as a small one.
_SPINS, _SPINS_BETWEEN_REPLAYS = 1000, 5000


def player(processor: Processor) -> Code:
    """`play(board, thread, last turn, scratch)`. It returns early when it has waited too long.

    Only thread 0 has a last turn, and lets the others play up to it.
    """
    code = Code(Type("float", 4), POINTER, INDEX, INDEX, POINTER)
    board, thread, last_turn, scratch = code.arguments
    parts, done = word(code, board, PARTS), code.at(board, 8 * PARTS_DONE)
    turns, turn = code.at(board, 8 * TURNS), Variable(_read(code, done) / parts)
    tried, spins = Variable(code.constant(-1)), Variable(code.constant(0))
    with code.when(thread == 0):
        code.write(f"store atomic {last_turn}, {turns} release, align 8")

    def is_open() -> Value:
        return turn.get() < _read(code, turns)

    def goes_on() -> Value:
        idle_spins = code.select(thread == 0, 0, code.constant(_SPINS_BETWEEN_REPLAYS))
        return spins.get() < code.select(is_open(), _SPINS, idle_spins)

    with _without_subnormals(code, processor), code.repeat(goes_on):
        spins.set(spins.get() + 1)
        with code.when(is_open() & (turn.get() != tried.get())):
            with code.loop(thread, thread + parts) as choice:
                part = code.select(choice < parts, choice, choice - parts)
                claim = code.at(board, 8 * (CLAIMS + LINE * part))
                with (
                    code.when(_read(code, claim) == turn.get()),
                    code.when(_claim(code, claim, turn.get())),
                ):
                    _play_part(code, board, turn.get(), part, scratch)
                    code.emit(INDEX, f"atomicrmw add {done}, i64 1 acq_rel")
            tried.set(turn.get())
            spins.set(0)
        latest = _read(code, done) / parts
        with code.when(latest == turn.get()):
            _pause(code, processor)
        spins.set(code.select(latest == turn.get(), spins.get(), 0))
        turn.set(latest)
    return code


def _play_part(code: Code, board: Value, turn: Value, part: Value, scratch: Value) -> None:
    parts, phases = word(code, board, PARTS), word(code, board, PHASES)
    place = turn + word(code, board, OFFSET)
    step = place / phases
    phase = code.at(word(code, board, PHASE_TABLE, POINTER), 8 * (place - step * phases))
    start, stop = Variable(word(code, phase, 0)), word(code, phase, 1)

    def call_at(index: Value) -> Value:
        return code.load(POINTER, code.at(word(code, board, CALL_TABLE, POINTER), 8 * index))

    def members_at(index: Value) -> Value:
        return word(code, call_at(code.least(index, stop - 1)), 1)

    # Calls that follow each other and have as many members are played member by member.
    with code.repeat(lambda: start.get() < stop):
        members, end = members_at(start.get()), Variable(start.get() + 1)
        with code.repeat(lambda: (end.get() < stop) & (members_at(end.get()) == members)):
            end.set(end.get() + 1)
        # They lie along a line, each `parts` long. A part is a stretch that is `members` long.
        low, high = part * members, (part + 1) * members
        with code.loop(low / parts, (high + parts - 1) / parts) as member:
            ends = code.most(low - member * parts, 0), code.least(high - member * parts, parts)
            with code.loop(start.get(), end.get()) as index:
                call = call_at(index)
                first, last = (word(code, call, 2) * at / parts for at in ends)
                with code.when(first < last):
                    arguments = ", ".join(map(str, [call, step, member, first, last, scratch]))
                    code.write(f"call void {word(code, call, 0, POINTER).name}({arguments})")
        start.set(end.get())


def _read(code: Code, address: Value) -> Value:
    return code.emit(INDEX, f"load atomic i64, {address} acquire, align 8")


def _claim(code: Code, address: Value, turn: Value) -> Value:
    outcome = code.emit(INDEX, f"cmpxchg {address}, {turn}, {turn + 1} acq_rel acquire")
    return code.emit(FLAG, f"extractvalue {{i64, i1}} {outcome.name}, 1")


def _pause(code: Code, processor: Processor) -> None:
    if processor.is_x86:
        code.intrinsic("x86.sse2.pause", None)
    else:  # `yield` takes no time on most cores. `isb` takes about as long as `pause`.
        code.intrinsic("aarch64.isb", None, code.constant(15, Type("i32")))


@contextmanager
def _without_subnormals(code: Code, processor: Processor) -> Iterator[None]:
    """Decaying moments would become subnormal numbers, on which CPUs are far slower than on 0."""
    if processor.is_x86:
        saved, changed = code.slot(Type("i32")), code.slot(Type("i32"))
        code.intrinsic("x86.sse.stmxcsr", None, saved)
        code.store(code.load(Type("i32"), saved) | 0x8040, changed)
        code.intrinsic("x86.sse.ldmxcsr", None, changed)
        yield
        code.intrinsic("x86.sse.ldmxcsr", None, saved)
    else:
        saved = code.intrinsic("aarch64.get.fpcr", INDEX)
        code.intrinsic("aarch64.set.fpcr", None, saved | 1 << 24)
        yield
        code.intrinsic("aarch64.set.fpcr", None, saved)
