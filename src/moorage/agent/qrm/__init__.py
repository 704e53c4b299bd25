"""Katalyst's QRM resource-plugin protocol, which the kubewharf fork of kubelet speaks."""
