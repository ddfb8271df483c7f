// Keeps slices, which Go takes from its own heap.
package main

import (
	"fmt"
	"io"
	"os"
)

var kept [][]byte

//go:noinline
func keepSlice() {
	slice := make([]byte, 1<<20)
	for index := range slice {
		slice[index] = 1
	}
	kept = append(kept, slice)
}

func main() {
	fmt.Println("ready")
	fmt.Scanln()
	for range 64 {
		keepSlice()
	}
	fmt.Println("done")
	io.Copy(io.Discard, os.Stdin)
}
