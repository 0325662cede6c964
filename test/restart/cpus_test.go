package restart

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/test/internal/rig"
)

func allowedCPUs(t *testing.T, thread int) (cpus []int) {
	t.Helper()
	var set unix.CPUSet
	if unix.SchedGetaffinity(thread, &set) != nil {
		return nil // It has ended.
	}
	for cpu := 0; len(cpus) < set.Count(); cpu++ {
		if set.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus
}

func TestAPinnedPollerHasItsCPUToItself(t *testing.T) {
	cpus := allowedCPUs(t, 0)
	if len(cpus) < 2 {
		t.Skip("it needs two CPUs")
	}
	daemon := rig.StartDaemon(t, rig.Options{Config: fmt.Sprintf("pollers: {cpus: [%d]}", cpus[0])})
	rig.Eventually(t, "all threads but one to leave the poller's CPU", func() bool {
		threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", daemon.PID()))
		counts := map[string]int{}
		for _, thread := range threads {
			id, _ := strconv.Atoi(thread.Name())
			counts[fmt.Sprint(allowedCPUs(t, id))]++
		}
		return counts[fmt.Sprint(cpus[:1])] == 1 && counts[fmt.Sprint(cpus[1:])] == len(threads)-1
	})
}

func TestADaemonWithoutASpareCPUSaysSo(t *testing.T) {
	cpu := allowedCPUs(t, 0)[0]
	daemon := rig.StartDaemon(t, rig.Options{Config: fmt.Sprintf("pollers: {cpus: [%d]}", cpu), Shell: fmt.Sprintf(`set -- taskset -c %d "$@"`, cpu)})
	rig.Eventually(t, "the warning", func() bool { return strings.Contains(daemon.Log(), "leave one out of pollers.cpus") })
}
