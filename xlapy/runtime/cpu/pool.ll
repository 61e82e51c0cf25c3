; A thread pool for one job at a time. pool.py explains it.

@callers = internal global i64 0, align 128  ; How many programs are running.
@taken = internal global i64 0, align 128 ; Whether one of them has a job here.
@unclaimed = internal global i64 0, align 128
@unfinished = internal global i64 0, align 128
@kernel = internal global ptr null, align 128
@arguments = internal global ptr null
@blocks = internal global i64 0
@chunks = internal global i64 0

declare i32 @sched_yield()
declare i64 @time(ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i32 @PyErr_CheckSignals()

; Runs one chunk of the job, if any is left. A job cannot change while a chunk of it is claimed.
define internal i1 @help() {
  %left = load atomic i64, ptr @unclaimed monotonic, align 8
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %claim, label %nothing
claim:
  %fewer = sub i64 %left, 1
  %outcome = cmpxchg ptr @unclaimed, i64 %left, i64 %fewer acquire monotonic
  %won = extractvalue { i64, i1 } %outcome, 1
  br i1 %won, label %run, label %something
run:
  %kernel = load ptr, ptr @kernel
  %arguments = load ptr, ptr @arguments
  %blocks = load i64, ptr @blocks
  %chunks = load i64, ptr @chunks
  %chunk = sub i64 %chunks, %left
  %start = mul i64 %blocks, %chunk
  %stop = add i64 %start, %blocks
  %first = udiv i64 %start, %chunks
  %last = udiv i64 %stop, %chunks
  call void %kernel(i64 %first, i64 %last, ptr %arguments)
  atomicrmw sub ptr @unfinished, i64 1 release
  br label %something
something:
  ret i1 true
nothing:
  ret i1 false
}

; Runs all blocks of a kernel, with whichever workers are awake.
define void @xlapy_parallel(ptr %kernel, ptr %arguments, i64 %blocks, i64 %chunks) {
  %outcome = cmpxchg ptr @taken, i64 0, i64 1 acquire monotonic
  %free = extractvalue { i64, i1 } %outcome, 1
  br i1 %free, label %publish, label %alone
alone:
  call void %kernel(i64 0, i64 %blocks, ptr %arguments)
  ret void
publish:
  store ptr %kernel, ptr @kernel
  store ptr %arguments, ptr @arguments
  store i64 %blocks, ptr @blocks
  store i64 %chunks, ptr @chunks
  store atomic i64 %chunks, ptr @unfinished monotonic, align 8
  store atomic i64 %chunks, ptr @unclaimed release, align 8
  br label %work
work:
  %spins = phi i64 [0, %publish], [%more, %wait]
  call i1 @help()
  %running = load atomic i64, ptr @unfinished acquire, align 8
  %finished = icmp eq i64 %running, 0
  br i1 %finished, label %done, label %wait
wait:
  %more = call i64 @spin(i64 %spins)
  br label %work
done:
  store atomic i64 0, ptr @taken release, align 8
  ret void
}

; Counts a turn of waiting, and now and then offers the core to a thread that has work.
define internal i64 @spin(i64 %spins) {
  %more = add i64 %spins, 1
  %phase = and i64 %more, 4095
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %yield, label %done
yield:
  call i32 @sched_yield()
  br label %done
done:
  ret i64 %more
}

; Helps until no program has been running for `patience` turns.
define void @xlapy_work(i64 %patience) {
start:
  br label %work
work:
  %idle = phi i64 [0, %start], [%next, %work]
  %spins = phi i64 [0, %start], [%more, %work]
  call i1 @help()
  %more = call i64 @spin(i64 %spins)
  %callers = load atomic i64, ptr @callers monotonic, align 8
  %quiet = icmp eq i64 %callers, 0
  %longer = add i64 %idle, 1
  %next = select i1 %quiet, i64 %longer, i64 0
  %patient = icmp slt i64 %next, %patience
  br i1 %patient, label %work, label %done
done:
  ret void
}

; Runs Python's signal handlers once a second, and says whether one raised. `%clock` starts at 0.
define i32 @xlapy_interrupted(ptr %clock) {
  %before = load i64, ptr %clock
  %now = call i64 @time(ptr null)
  store i64 %now, ptr %clock
  %ticked = icmp ne i64 %now, %before
  %started = icmp ne i64 %before, 0
  %due = and i1 %ticked, %started
  br i1 %due, label %ask, label %no
ask:
  %state = call i32 @PyGILState_Ensure()
  %raised = call i32 @PyErr_CheckSignals()
  call void @PyGILState_Release(i32 %state)
  ret i32 %raised
no:
  ret i32 0
}

; Runs a program's driver without the GIL, and keeps the workers awake meanwhile.
define void @xlapy_run(ptr %driver, ptr %allocations) {
  %thread = call ptr @PyEval_SaveThread()
  atomicrmw add ptr @callers, i64 1 monotonic
  call void %driver(ptr %allocations)
  atomicrmw sub ptr @callers, i64 1 monotonic
  call void @PyEval_RestoreThread(ptr %thread)
  ret void
}
