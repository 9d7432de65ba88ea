package process

import (
	"os/exec"
	"runtime"
	"sync"
	"syscall"

	"github.com/prometheus/procfs"
)

// spawner runs jobs on a thread that lives as long as we do, because the
// kernel sends Pdeathsig when the thread that forked ends, not the process.
var spawner = sync.OnceValue(func() chan<- func() {
	jobs := make(chan func())
	go runSpawner(jobs)
	return jobs
})

func runSpawner(jobs <-chan func()) {
	runtime.LockOSThread()
	for job := range jobs {
		job()
	}
}

func start(cmd *exec.Cmd) error {
	cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL
	result := make(chan error)
	spawner() <- func() { result <- cmd.Start() }
	return <-result
}

func readTable() []entry {
	procs, _ := procfs.AllProcs() // without /proc, only the child itself is tracked
	table := make([]entry, 0, len(procs))
	for _, proc := range procs {
		if stat, err := proc.Stat(); err == nil {
			table = append(table, entry{
				pid: stat.PID, parent: stat.PPID, group: stat.PGRP,
				resident: uint64(max(0, stat.ResidentMemory())), zombie: stat.State == "Z",
			})
		}
	}
	return table
}
