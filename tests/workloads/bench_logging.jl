# A Julia loop that logs from every pass, and answers the same `run` order as bench.c.
using Logging

const WEIGHTS = ones(10_000)
const RECORDS = Any[]
const BATCH = 50

struct Keeper <: AbstractLogger end
Logging.min_enabled_level(::Keeper) = Logging.Debug
Logging.shouldlog(::Keeper, about...) = true
function Logging.handle_message(::Keeper, level, message, about...; more...)
    push!(RECORDS, (level, message, time()))
    length(RECORDS) > 50_000 && popfirst!(RECORDS)
end

# Gives the time of its own computation, which allocates nothing and so serves as the reference.
function pass()
    scaled = WEIGHTS .* 1.001
    start = time_ns()
    total = sum(sin, WEIGHTS)
    reference = time_ns() - start
    @info "pass: " * repeat("descriptor ", 40) * string(total + scaled[1])
    return reference
end

function run(seconds)
    batches, finish = Float64[], time_ns() + seconds * 1e9
    while (start = time_ns()) < finish
        unit = sort!([pass() for _ in 1:BATCH])[BATCH ÷ 2]
        push!(batches, (time_ns() - start) / BATCH / unit)
    end
    return sum(batches) / length(batches)
end

with_logger(Keeper()) do
    println("ready")
    foreach(order -> println("result ", run(parse(Float64, split(order)[3]))), eachline())
end
