# Takes native memory in many kinds of frame, and prints Julia's own backtrace of each place, as frames.py does.
const TOLD = String[]

@noinline function tell(size)
    frames = stacktrace(backtrace())
    frames = frames[findfirst(frame -> frame.func == :tell, frames)+1:end]
    # A statement at the top level is interpreted, and has no native frame.
    filter!(frame -> frame.func != Symbol("top-level scope"), frames)
    push!(TOLD, join(["backtrace $size"; ["$(frame.func)|$(frame.line)" for frame in frames]], "|"))
    return size
end

@noinline plain(size) = ccall(:malloc, Ptr{Cvoid}, (Csize_t,), tell(size))

@inline inner(size) = ccall(:malloc, Ptr{Cvoid}, (Csize_t,), tell(size)) + 1
@inline function middle(size)
    return inner(size) + 1
end
@noinline outer(size) = middle(size) + 1

@noinline recurse(depth) = (depth == 0 ? plain(70003) : recurse(depth - 1)) + 1

@noinline function dispatched!(things)
    things[1](70004)
    return nothing
end

function main()
    plain(70001)
    outer(70002)
    recurse(50)
    dispatched!(Any[plain])
    foreach(size -> plain(size) + 1, [70005])
    wait(@async plain(70006) + 1)
    # This one is compiled while the trace runs.
    Base.invokelatest(@eval () -> plain(70007) + 1)
    return nothing
end

println("ready")
readline()
main()
foreach(println, TOLD)
println("done")
read(stdin)
