# Arguments: the story, seconds, and optionally "fixed".
#   churn     arrays live long enough to grow old, and then die
#   climbing  the same with the collector held back, so that memory is still rising
#   logs      a logger keeps a short string from each pass, beside a large array that dies at once
#   mpi       a datatype is made through ccall for each exchange, and never freed
using Logging

const FIXED = "fixed" in ARGS
const WEIGHTS = ones(10_000)

const TAPE = [zeros(10_000) for _ in 1:(ARGS[1] == "mpi" ? 0 : 1500)]
@noinline function gradient_step(step)
    slot = mod1(step, length(TAPE))
    if FIXED
        TAPE[slot] .= WEIGHTS .* step
    else
        TAPE[slot] = WEIGHTS .* step  # LINE churn
    end
    return sum(sin, TAPE[slot])
end

function slow_gradient_step(step)
    gradient_step(step)
    Libc.systemsleep(0.002)
end

const RECORDS = Any[]
struct Keeper <: AbstractLogger end
Logging.min_enabled_level(::Keeper) = Logging.Debug
Logging.shouldlog(::Keeper, about...) = true
Logging.catch_exceptions(::Keeper) = false
Logging.handle_message(::Keeper, level, message, about...; more...) = FIXED || push!(RECORDS, (level, message, time()))

@noinline function forward(step)
    scaled = WEIGHTS .* 1.001
    total = sum(sin, scaled)
    @info "layer $step: " * repeat("descriptor ", 40) * string(total)  # LINE logs
    return total
end

const MPI = "libmpi.so.40"
const DATATYPE = Ref(C_NULL)
@noinline function exchange(_)
    double = cglobal((:ompi_mpi_double, MPI))
    ccall((:MPI_Type_vector, MPI), Cint, (Cint, Cint, Cint, Ptr{Cvoid}, Ptr{Ptr{Cvoid}}), 16384, 1, 2, double, DATATYPE); ccall((:MPI_Type_commit, MPI), Cint, (Ptr{Ptr{Cvoid}},), DATATYPE)  # LINE mpi
    FIXED && ccall((:MPI_Type_free, MPI), Cint, (Ptr{Ptr{Cvoid}},), DATATYPE)
    return sum(sin, WEIGHTS)
end

function run(pass, seconds)
    finish, step = time() + seconds, 0
    while time() < finish
        pass(step += 1)
    end
end

function main(story, seconds)
    pass = Dict("churn" => gradient_step, "climbing" => slow_gradient_step, "logs" => forward, "mpi" => exchange)[story]
    story == "mpi" && ccall((:MPI_Init, MPI), Cint, (Ptr{Cvoid}, Ptr{Cvoid}), C_NULL, C_NULL)
    # As on a machine so large that the next collection is far off.
    story == "climbing" && GC.enable(false)
    run(pass, 1.0)
    println("ready")
    readline()
    run(pass, seconds)
    println("done")
    read(stdin)
    story == "mpi" && ccall((:MPI_Finalize, MPI), Cint, ())
end

with_logger(() -> main(ARGS[1], parse(Float64, ARGS[2])), Keeper())
