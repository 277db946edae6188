"""The provider's side of payment channels: sessions, vouchers, claims, and how it is reached."""
