# shellcheck shell=bash
# An ordinary user audits a machine on which root has a leak too.
./drip leak &
as_nobody ./drip leak &
as_nobody ./drip steady &
sleep 0.5
as_nobody ./leakbpf --all -d 6 --format json >all.json 2>all.log
