# shellcheck shell=bash
# The tracer is held up while a target's child ends, and its pid goes to a process that is no target.
mkfifo orders
./reusedpid parent <orders >parent.log &
parent=$!
exec 3>orders
eventually grep ready parent.log
./leakbpf --pid $parent --mode exact --format json >report.json 2>leakbpf.log &
tracer=$!
eventually grep tracing leakbpf.log
kill -STOP $tracer
eventually sh -c "! grep -L stopped /proc/$tracer/task/*/status | grep ."
echo >&3
eventually grep 'done' parent.log
sleep 0.1
./reusedpid "$(sed -n 2p parent.log)" >stranger.log &
stranger=$!
eventually grep started stranger.log
kill -CONT $tracer
wait $stranger
kill -TERM $tracer
wait $tracer
