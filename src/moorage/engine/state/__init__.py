"""What the engine knows: pods and gangs, who has which room, and what waits."""
