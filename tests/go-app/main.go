// An ordinary Go program, which also runs under EGo. Its argument is a number of rounds. It prints
// "ready", and starts at a line or the end of its input.
package main

import (
	"bufio"
	"fmt"
	"os"
	"strconv"
	"sync"
	"time"
)

type worker interface{ work(steps int) int }

type mixer struct{ seed int }

// A leaf with no frame, and an indirect call to it. Frame pointers would skip its caller.
//
//go:noinline
func (m *mixer) work(steps int) int {
	value := m.seed
	for step := 0; step < steps; step++ {
		value = value*31 + step
	}
	return value
}

//go:noinline
func compute(w worker) int {
	return w.work(100000) + 1
}

var kept [64][]byte

// The allocator and the collector switch to the system's stack.
//
//go:noinline
func allocate() {
	for i := range kept {
		kept[i] = make([]byte, 1000)
	}
}

// This calls C, on the system's stack.
//
//go:noinline
func readClock() {
	for i := 0; i < 200; i++ {
		time.Now()
	}
}

func main() {
	rounds, err := strconv.Atoi(os.Args[1])
	if err != nil {
		panic(err)
	}
	fmt.Println("ready")
	bufio.NewReader(os.Stdin).ReadString('\n')

	var group sync.WaitGroup
	for _, task := range []func(){func() { compute(&mixer{rounds}) }, allocate, readClock} {
		group.Add(1)
		go repeat(rounds, task, &group)
	}
	group.Wait()
	fmt.Println("done")
}

//go:noinline
func repeat(rounds int, task func(), group *sync.WaitGroup) {
	defer group.Done()
	for round := 0; round < rounds; round++ {
		task()
	}
}
