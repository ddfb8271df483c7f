# Keeps 8 MiB in vectors that have been cut back to a few elements.
const KEPT = Vector{Int16}[]
println("ready")
readline()
for part in 1:64
    push!(KEPT, resize!(ones(Int16, 1 << 16), part % 4))
end
println("done")
read(stdin)
