"""Escrowed jobs: offers, claims, results, settlement, hand-backs and recovery after a crash."""
