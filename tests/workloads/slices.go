// Keeps slices, which Go takes from its own heap, and blocks from the C library's.
package main

// #include <stdlib.h>
import "C"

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
	C.malloc(100)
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
