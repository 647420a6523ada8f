// Command pulumi-resource-kubernetes is Pulumi's own Kubernetes provider, linked from its Go module.
// It stands in for the released plugin on machines that reach a Go module proxy but not GitHub.
package main

import "github.com/pulumi/pulumi-kubernetes/provider/v4/pkg/provider"

// The release nearest to the commit that go.mod pins.
const version = "4.25.0"

func main() {
	// A release embeds a generated schema and Terraform mapping. Deploying reads neither.
	schema, terraformMapping := []byte(`{"name": "kubernetes"}`), []byte(`{}`)
	provider.Serve("kubernetes", version, schema, terraformMapping)
}
