"""The loop that evaluates, steps and takes the next row, in LLVM's language.

    for each of `turns`, while there is work to do and room to log it:
        for each lane:
            if it is empty, load the state of the next column in the queue
            round its point, evaluate there, and gather what was found
        step all the lanes together
        for each lane:
            if the step refused what was found, store the old state and mark the column
            otherwise, if there is a log, add the new state to it
            if its fit has stopped, store the new state
            if this is the last turn, store the new state and put the column back in the queue

Without a kernel to evaluate with, `found` holds an evaluation for each column in the queue. Each
then takes one step, which cannot refuse. The loop returns how much of the queue it has finished.
"""

from leafwise.programs._iterates import FLAGS, LOG_ENTRIES
from leafwise.programs.native._compile import Processor

PARAMETERS = {
    "turns": "i64",
    "count": "i64",
    "queue": "ptr",
    "states": "ptr",
    "columns": "i64",
    "refused": "ptr",
    "constants": "ptr",
    "point": "i64",
    "size": "i64",
    "x": "ptr",
    "x.bytes": "i64",
    "sources": "ptr",
    "found": "ptr",
    "found.bytes": "i64",
    "found.step": "i64",
    "evaluate": "ptr",
    "arguments": "ptr",
    "rows": "ptr",
    "row": "ptr",
    "log": "ptr",
}


def _counted(name: str, parameters: str, body: str) -> str:
    """A function that runs `body` for each `%k` below `%count`, which is at least 1."""
    return f"""
define internal void @{name}({parameters}, i64 %count) nounwind {{
entry:
br label %turn
turn:
%k = phi i64 [0, %entry], [%k.next, %turn]
{body}
%k.next = add i64 %k, 1
%more = icmp slt i64 %k.next, %count
br i1 %more, label %turn, label %done
done:
ret void
}}"""


_COPY = _counted(
    "copy",
    "ptr %to, i64 %to.step, ptr %from, i64 %from.step",
    """%from.at = mul i64 %k, %from.step
%to.at = mul i64 %k, %to.step
%source = getelementptr double, ptr %from, i64 %from.at
%target = getelementptr double, ptr %to, i64 %to.at
%x = load double, ptr %source
store double %x, ptr %target""",
)


def _conversions(kind: str, width: int) -> str:
    """Functions between a lane and the arrays of a kernel, whose floats are of this kind."""
    narrow, widen = ("fptrunc", "fpext") if kind == "float" else ("bitcast", "bitcast")
    rounding = f"""%source = getelementptr [{width} x double], ptr %lane, i64 %k
%target = getelementptr {kind}, ptr %x, i64 %k
%exact = load double, ptr %source
%rounded = {narrow} double %exact to {kind}
%seen = {widen} {kind} %rounded to double
store {kind} %rounded, ptr %target
store double %seen, ptr %source"""
    gathering = f"""%entry.k = getelementptr i64, ptr %sources, i64 %k
%at = load i64, ptr %entry.k
%is.zero = icmp slt i64 %at, 0
%inside = getelementptr {kind}, ptr %found, i64 %at
%source = select i1 %is.zero, ptr %zero, ptr %inside
%target = getelementptr [{width} x double], ptr %lane, i64 %k
%x = load {kind}, ptr %source
%wide = {widen} {kind} %x to double
store double %wide, ptr %target"""
    return _counted(f"round.{kind}", "ptr %lane, ptr %x", rounding) + _counted(
        f"gather.{kind}", "ptr %lane, ptr %found, ptr %sources, ptr %zero", gathering
    )


def _by_kind(function: str, size: str, arguments: str) -> str:
    """A call of whichever form of a conversion is for floats of `size` bytes."""
    return f"""%{function}.is.float = icmp eq i64 {size}, 4
br i1 %{function}.is.float, label %{function}.float, label %{function}.double
{function}.float:
call void @{function}.float({arguments})
br label %{function}.done
{function}.double:
call void @{function}.double({arguments})
br label %{function}.done
{function}.done:"""


def loop_text(state: int, each: int, width: int, processor: Processor) -> str:
    """The function `kernel`, about a `step` of `width` lanes and vectors of these lengths."""
    parameters = ", ".join(f"{kind} %{name}" for name, kind in PARAMETERS.items())
    pool, evaluated = (state + FLAGS) * width, each * width
    return f"""
define i64 @kernel({parameters}) nounwind {{
entry:
%first = alloca [{pool} x double], align 64
%second = alloca [{pool} x double], align 64
%new = alloca [{evaluated} x double], align 64
%lanes = alloca [{width} x i64]
%cursor = alloca i64
%busy = alloca i64
%zero = alloca i64
%logged = alloca i64
{processor.flush.enter}
call void @llvm.memset.p0.i64(ptr %first, i8 0, i64 {8 * pool}, i1 false)
call void @llvm.memset.p0.i64(ptr %new, i8 0, i64 {8 * evaluated}, i1 false)
call void @llvm.memset.p0.i64(ptr %lanes, i8 -1, i64 {8 * width}, i1 false)
store i64 0, ptr %cursor
store i64 0, ptr %busy
store i64 0, ptr %zero
store i64 0, ptr %logged
%has.log = icmp ne ptr %log, null
%has.kernel = icmp ne ptr %evaluate, null
br label %turn

turn:
%left = phi i64 [%turns, %entry], [%left.next, %turned]
%old = phi ptr [%first, %entry], [%next, %turned]
%next = phi ptr [%second, %entry], [%old, %turned]
%left.next = sub i64 %left, 1
%is.spent = icmp eq i64 %left.next, 0
%entries = load i64, ptr %logged
%is.full = icmp sgt i64 %entries, {LOG_ENTRIES - 2 * width}
%is.last = or i1 %is.spent, %is.full
br label %fill

fill:
%k = phi i64 [0, %turn], [%k.next, %filled]
%lane = getelementptr i64, ptr %lanes, i64 %k
%old.k = getelementptr double, ptr %old, i64 %k
%new.k = getelementptr double, ptr %new, i64 %k
%position = load i64, ptr %cursor
%held = load i64, ptr %lane
%is.empty = icmp slt i64 %held, 0
br i1 %is.empty, label %empty, label %round
empty:
%is.waiting = icmp slt i64 %position, %count
br i1 %is.waiting, label %take, label %filled
take:
%head = getelementptr i64, ptr %queue, i64 %position
%taken = load i64, ptr %head
store i64 %taken, ptr %lane
%stored = getelementptr double, ptr %states, i64 %taken
call void @copy(ptr %old.k, i64 {width}, ptr %stored, i64 %columns, i64 {state})
call i64 @add(ptr %cursor, i64 1)
call i64 @add(ptr %busy, i64 1)
br label %round
round:
%point.k = getelementptr [{width} x double], ptr %old.k, i64 %point
{_by_kind("round", "%x.bytes", "ptr %point.k, ptr %x, i64 %size")}
br i1 %has.kernel, label %call, label %gather
call:
%column = load i64, ptr %lane
%row.source = getelementptr i64, ptr %rows, i64 %column
%row.number = load i64, ptr %row.source
store i64 %row.number, ptr %row
call i64 %evaluate(i64 1, ptr %arguments)
br label %gather
gather:
%offset = mul i64 %position, %found.step
%own = getelementptr i8, ptr %found, i64 %offset
{_by_kind("gather", "%found.bytes", f"ptr %new.k, ptr %own, ptr %sources, ptr %zero, i64 {each}")}
br label %filled
filled:
%k.next = add i64 %k, 1
%fills = icmp slt i64 %k.next, {width}
br i1 %fills, label %fill, label %advance

advance:
call void @step(ptr %old, ptr %new, ptr %constants, ptr %next)
br label %drain

drain:
%j = phi i64 [0, %advance], [%j.next, %drained]
%lane.j = getelementptr i64, ptr %lanes, i64 %j
%column.j = load i64, ptr %lane.j
%is.idle = icmp slt i64 %column.j, 0
br i1 %is.idle, label %drained, label %judge
judge:
%old.j = getelementptr double, ptr %old, i64 %j
%next.j = getelementptr double, ptr %next, i64 %j
%going.source = getelementptr [{width} x double], ptr %next.j, i64 {state}
%refusal.source = getelementptr [{width} x double], ptr %next.j, i64 {state + 1}
%going = load double, ptr %going.source
%refusal = load double, ptr %refusal.source
%would.go = fcmp one double %going, 0.0
%would.refuse = fcmp one double %refusal, 0.0
%can.go = and i1 %would.go, %has.kernel
%refuses = and i1 %would.refuse, %has.kernel
%goes = select i1 %refuses, i1 false, i1 %can.go
%stays = select i1 %is.last, i1 false, i1 %goes
%logs = select i1 %refuses, i1 false, i1 %has.log
br i1 %logs, label %write, label %decide
write:
%end = call i64 @add(ptr %logged, i64 1)
%after = getelementptr [{1 + state} x double], ptr %log, i64 %end
%label = getelementptr double, ptr %after, i64 {-1 - state}
%record = getelementptr double, ptr %after, i64 {-state}
%number = sitofp i64 %column.j to double
store double %number, ptr %label
call void @copy(ptr %record, i64 1, ptr %next.j, i64 {width}, i64 {state})
br label %decide
decide:
br i1 %stays, label %drained, label %release
release:
%kept = select i1 %refuses, ptr %old.j, ptr %next.j
%home = getelementptr double, ptr %states, i64 %column.j
call void @copy(ptr %home, i64 %columns, ptr %kept, i64 {width}, i64 {state})
%mark = getelementptr i8, ptr %refused, i64 %column.j
%flag = zext i1 %refuses to i8
store i8 %flag, ptr %mark
store i64 -1, ptr %lane.j
call i64 @add(ptr %busy, i64 -1)
br i1 %goes, label %requeue, label %drained
requeue:
%front = call i64 @add(ptr %cursor, i64 -1)
%slot = getelementptr i64, ptr %queue, i64 %front
store i64 %column.j, ptr %slot
br label %drained
drained:
%j.next = add i64 %j, 1
%drains = icmp slt i64 %j.next, {width}
br i1 %drains, label %drain, label %turned

turned:
%finished = load i64, ptr %cursor
%in.lanes = load i64, ptr %busy
%settled = sub i64 %finished, %in.lanes
%has.work = icmp slt i64 %settled, %count
%more = select i1 %is.last, i1 false, i1 %has.work
br i1 %more, label %turn, label %done
done:
{processor.flush.leave}
ret i64 %finished
}}

define internal i64 @add(ptr %counter, i64 %change) nounwind {{
%before = load i64, ptr %counter
%after = add i64 %before, %change
store i64 %after, ptr %counter
ret i64 %after
}}
{_COPY}
{_conversions("float", width)}
{_conversions("double", width)}
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
{processor.flush.declarations}
"""
